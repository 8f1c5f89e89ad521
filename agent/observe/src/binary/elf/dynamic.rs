//! The libraries that a file asks the dynamic linker to load.

use std::ffi::CStr;

use object::{LittleEndian as LE, elf};

use super::image::Image;

/// The most entries of a `.dynamic` section that are read.
const MAX_ENTRIES: usize = 1024;
const MAX_NAME_BYTES: usize = 4096;

/// A file's `DT_SONAME` and `DT_NEEDED` entries, without any directories.
#[derive(Clone, Debug, Default)]
pub(crate) struct Dependencies {
    pub soname: Option<String>,
    pub needed: Vec<String>,
}

impl Dependencies {
    /// Empty if the file is static or malformed.
    pub fn read(image: &Image) -> Self {
        let [table, strings] =
            [".dynamic", ".dynstr"].map(|name| image.read_named(name).unwrap_or_default());
        let entries: &[elf::Dyn64<LE>] =
            object::pod::slice_from_all_bytes(&table).unwrap_or_default();
        let name = |entry: &elf::Dyn64<LE>| {
            let rest = strings.get(entry.d_val.get(LE) as usize..)?;
            let path = CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_NAME_BYTES)]).ok()?;
            Some(path.to_string_lossy().rsplit('/').next()?.to_owned())
        };
        let names = |tag| {
            let entries = entries.iter().take(MAX_ENTRIES);
            entries.filter(move |entry| entry.d_tag.get(LE) == tag).filter_map(name)
        };
        Self { soname: names(elf::DT_SONAME).next(), needed: names(elf::DT_NEEDED).collect() }
    }
}
