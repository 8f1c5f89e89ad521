//! Finds and reads the configuration files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::error::ConfigError;

const SYSTEM_DIRECTORY: &str = "/etc/lockstep";
const MAX_BYTES: u64 = 1 << 20;

/// A configuration file.
#[derive(Clone, Debug)]
pub struct ConfigDocument {
    /// The file's path, as errors and origins show it.
    pub name: String,
    /// The file's contents.
    pub bytes: Vec<u8>,
}

pub(crate) fn shipped() -> Vec<ConfigDocument> {
    let document =
        |name, text: &str| ConfigDocument { name: format!("shipped/{name}"), bytes: text.into() };
    vec![
        document("agent.json", include_str!("../shipped/agent.json")),
        document("resource_generic.json", include_str!("../shipped/resource_generic.json")),
    ]
}

/// The administrator's directory and then the user's, where they exist.
pub(crate) fn standard_directories() -> impl Iterator<Item = PathBuf> {
    let base = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let base = base.filter(|base| base.is_absolute());
    let own = base.or_else(|| Some(std::env::home_dir()?.join(".config")));
    // Under `sudo`, HOME can be another user's, whose files must not configure root's commands.
    let is_own = |directory: &PathBuf| {
        fs::metadata(directory).is_ok_and(|found| found.uid() == nix::unistd::geteuid().as_raw())
    };
    let system = Some(PathBuf::from(SYSTEM_DIRECTORY)).filter(|directory| directory.is_dir());
    system.into_iter().chain(own.map(|base| base.join("lockstep")).filter(is_own))
}

/// Reads a file, or the documents of a directory in the order of their names.
pub(crate) fn read(path: &Path) -> Result<Vec<ConfigDocument>, ConfigError> {
    if !path.is_dir() {
        return Ok(vec![read_file(path)?]);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.map_err(|cause| failure(path, cause))?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".json") && (name.starts_with("resource") || name.starts_with("agent"))
    });
    paths.sort();
    paths.iter().map(|path| read_file(path)).collect()
}

fn read_file(path: &Path) -> Result<ConfigDocument, ConfigError> {
    /// A command may load its configuration twice, and a pipe would be empty the second time.
    static PIPED: Mutex<BTreeMap<PathBuf, ConfigDocument>> = Mutex::new(BTreeMap::new());
    let mut piped = PIPED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(document) = piped.get(path) {
        return Ok(document.clone());
    }
    let bytes = lockstep_text::read_bytes(path, MAX_BYTES);
    let bytes = bytes.map_err(|error| failure(path, error.cause))?;
    let document = ConfigDocument { name: path.display().to_string(), bytes };
    if !path.is_file() {
        piped.insert(path.into(), document.clone());
    }
    Ok(document)
}

fn failure(path: &Path, cause: impl Display) -> ConfigError {
    ConfigError { place: path.display().to_string(), cause: format!("cannot read it: {cause}") }
}
