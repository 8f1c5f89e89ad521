//! One program for all fuzz targets, so that it links once. `FUZZ_TARGET` names the one to run.
//!
//! A target must not panic, overflow, hang or run out of memory, and some also check their results.
//! Each target has a directory in `seeds`.

#![no_main]

mod files;
mod messages;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").unwrap_or_default().as_str() {
        "cluster" => |bytes| as_json(bytes, messages::cluster),
        "commands" => lockstep_farm::fuzz::commands,
        "config" => files::config,
        "elf" => lockstep_observe::fuzz::elf,
        "hostfile" => |bytes| as_text(bytes, files::host_file),
        "hostlist" => |bytes| as_text(bytes, files::host_list),
        "journal" => files::journal,
        "nodefile" => |bytes| as_text(bytes, lockstep_farm::fuzz::node_file),
        "options" => |bytes| as_text(bytes, files::options),
        "report" => |bytes| as_json(bytes, files::report),
        "shim" => lockstep_observe::fuzz::shim_memory,
        "topology" => |bytes| as_text(bytes, files::topology),
        "wire" => |bytes| as_json(bytes, messages::wire),
        "workload" => |bytes| as_text(bytes, files::workload),
        other => panic!("FUZZ_TARGET is {other:?}, which is no target"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

fn as_text(bytes: &[u8], target: fn(&str)) {
    if let Ok(text) = lockstep_text::decode(bytes) {
        target(&text);
    }
}

/// Decodes the input and expands five marker characters to extreme numbers, which byte mutations
/// seldom produce.
fn as_json(bytes: &[u8], target: fn(&str)) {
    const EXTREMES: [(&str, &str); 5] = [
        ("@", "4294967295"),
        ("^", "18446744073709551615"),
        ("~", "1e308"),
        ("|", "5e-324"),
        ("`", "-1e308"),
    ];
    if let Ok(text) = lockstep_text::decode(bytes) {
        target(&EXTREMES.iter().fold(text, |text, (sign, number)| text.replace(sign, number)));
    }
}
