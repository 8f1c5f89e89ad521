//! Caches what each file has to do with MPI, so that a thousand ranks cost one reading of each
//! file.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use parking_lot::Mutex;

use super::symbols::MpiSymbols;
use crate::binary::elf::image::{FileVersion, Image, open_regular};

/// The cache is emptied when it exceeds either limit.
const MAX_FILES: usize = 8192;
const MAX_LIBRARIES: usize = 32;

/// A file's place in the cache. It is locked while the file is read, so that a stalled file server
/// blocks only the threads that need that file.
type CacheSlot = Arc<Mutex<Option<Arc<MpiSymbols>>>>;

#[derive(Default)]
pub(crate) struct FileCache {
    entries: Mutex<HashMap<FileVersion, CacheSlot>>,
    libraries: Mutex<usize>,
}

impl FileCache {
    /// Reads a file's MPI symbols, or finds them in the cache. The result is empty for anything but
    /// an ELF file for this machine's processor.
    pub fn look_up(&self, path: &Path) -> io::Result<Arc<MpiSymbols>> {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return Ok(Arc::default());
        }
        let entry = {
            let mut entries = self.entries.lock();
            let mut libraries = self.libraries.lock();
            if entries.len() >= MAX_FILES || *libraries > MAX_LIBRARIES {
                entries.clear();
                *libraries = 0;
            }
            Arc::clone(entries.entry(FileVersion::of(&metadata)).or_default())
        };
        let mut entry = entry.lock();
        if let Some(object) = &*entry {
            return Ok(Arc::clone(object));
        }
        let file = open_regular(path)?;
        if FileVersion::of(&file.metadata()?) != FileVersion::of(&metadata) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let object = match Image::parse(&file) {
            Ok(image) => MpiSymbols::read(&image)?,
            Err(_) => MpiSymbols::default(),
        };
        *self.libraries.lock() += usize::from(object.library.is_some());
        Ok(Arc::clone(entry.insert(Arc::new(object))))
    }
}
