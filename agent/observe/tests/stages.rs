//! Holds the order of the stages that `lib.rs` states, and keeps the pure stages pure.

use std::fs;
use std::path::{Path, PathBuf};

const SOURCES: [&str; 3] = ["sample", "probe", "shim"];
const PURE: [&str; 3] = ["reading", "budget", "account"];
/// What a pure stage may not mention, besides the sources.
const IMPURE: [&str; 9] = [
    "crate::counters",
    "lockstep_sys",
    "aya",
    "nix::",
    "libc::",
    "procfs",
    "tokio",
    "fs::",
    "Instant",
];

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The first column of the table in `lib.rs`.
fn stages() -> Vec<String> {
    let text = fs::read_to_string(src().join("lib.rs")).unwrap();
    let rows = text.lines().filter_map(|line| line.strip_prefix("//! | `")?.split_once('`'));
    rows.map(|(stage, _)| stage.to_owned()).collect()
}

/// Every line of code below `path` with its file, leaving out comments and unit tests.
fn code(path: &Path) -> Vec<(PathBuf, String)> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|&line| line != "mod tests {");
    let lines = lines.filter(|line| !line.trim_start().starts_with("//"));
    lines.map(|line| (path.to_owned(), line.to_owned())).collect()
}

#[test]
fn every_folder_is_a_stage() {
    let entries = src().read_dir().unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().is_dir());
    let mut folders: Vec<_> = folders.map(|it| it.file_name().into_string().unwrap()).collect();
    let mut stages = stages();
    folders.sort();
    stages.sort();
    assert_eq!(folders, stages);
}

#[test]
fn a_stage_imports_only_what_it_may() {
    let stages = stages();
    for (nth, stage) in stages.iter().enumerate() {
        let is_pure = PURE.contains(&stage.as_str());
        let mut others: Vec<&str> = stages[nth + 1..].iter().map(String::as_str).collect();
        if is_pure || SOURCES.contains(&stage.as_str()) {
            others.extend(SOURCES.into_iter().filter(|source| source != stage));
        }
        let mut forbidden: Vec<String> = others.iter().map(|it| format!("crate::{it}")).collect();
        if is_pure {
            forbidden.extend(IMPURE.map(String::from));
        }
        for (file, line) in code(&src().join(stage)) {
            let found = forbidden.iter().find(|word| line.contains(*word));
            assert_eq!(found, None, "{}: {line}", file.display());
        }
    }
}
