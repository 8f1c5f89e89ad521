use std::io::{self, Read};
use std::path::Path;

use lockstep_text::{decode, lines, read, read_from};

#[test]
fn every_way_of_saving_gives_the_same_text() {
    let utf16: Vec<u8> = "\u{feff}a\r\né".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let others = ["\u{feff}a\r\né", "a\ré", "\u{feff}a\r\n\u{feff}é"].map(str::as_bytes);
    for bytes in others.into_iter().chain([&utf16[..]]) {
        assert_eq!(decode(bytes).unwrap(), "a\né");
    }
    assert!(decode(b"\x1f\x8b\x08\0").is_err());
}

#[test]
fn an_endless_file_is_refused_by_name() {
    let error = read(Path::new("/dev/zero"), 4096).unwrap_err();
    assert_eq!(error.to_string(), "/dev/zero: larger than the limit of 4 KiB");
}

#[test]
fn a_stream_is_read_no_further_than_it_must_be() {
    let mut zeros = io::repeat(0).take(1 << 20);
    assert!(read_from(&mut zeros, 1 << 30).unwrap_err().cause.starts_with("not a text file"));
    assert!(zeros.limit() > 1 << 19);
    let letters = |count| read_from(io::repeat(b'a').take(count), 1 << 20);
    assert_eq!(letters(1 << 20).unwrap().len(), 1 << 20);
    assert_eq!(letters(u64::MAX).unwrap_err().cause, "larger than the limit of 1 MiB");
}

#[test]
fn blank_lines_keep_their_numbers() {
    assert_eq!(lines("a\n \n\tb \n").collect::<Vec<_>>(), [(1, "a"), (3, "b")]);
}
