//! A record of what the committed BPF objects were built from, by which any toolchain can tell that
//! they are stale.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::objects::{ARCHITECTURES, object_path, workspace};
use super::tools;

/// The contents of `ebpf/objects/build.json`. Digests are SHA-256.
#[derive(Serialize, Deserialize)]
pub struct BuildRecord {
    pub toolchain: String,
    pub sources: String,
    pub objects: BTreeMap<String, String>,
}

impl BuildRecord {
    /// The record of the current sources, objects and compiler.
    pub fn of_checkout() -> Result<Self> {
        let mut objects = BTreeMap::new();
        for arch in ARCHITECTURES {
            let digest = Sha256::digest(read(&object_path(arch))?);
            objects.insert(arch.to_owned(), format!("{digest:x}"));
        }
        Ok(Self { toolchain: tools::versions()?, sources: digest_sources(&workspace())?, objects })
    }

    pub fn load() -> Result<Self> {
        serde_json::from_slice(&read(&path())?).context("ebpf/objects/build.json is damaged")
    }

    pub fn save(&self) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        fs::write(path(), text).context("cannot write ebpf/objects/build.json")
    }
}

fn path() -> PathBuf {
    workspace().join("objects/build.json")
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn digest_sources(root: &Path) -> Result<String> {
    let mut files = Vec::new();
    find_sources(root, &mut files)?;
    files.sort();
    let mut digest = Sha256::new();
    for file in files {
        let contents = read(&file)?;
        digest.update(format!("{}\0{}\0", file.strip_prefix(root)?.display(), contents.len()));
        digest.update(contents);
    }
    Ok(format!("{:x}", digest.finalize()))
}

fn find_sources(directory: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() && !path.ends_with("target") {
            find_sources(&path, files)?;
        } else if path.extension().is_some_and(|end| end == "rs" || end == "toml" || end == "lock")
        {
            files.push(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(files: &[(&str, &str)]) -> String {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        digest_sources(root.path()).unwrap()
    }

    #[test]
    fn the_digest_follows_the_source_and_nothing_else() {
        let (main, lock) = (("src/main.rs", "a"), ("Cargo.lock", "b"));
        let original = digest(&[main, lock]);
        assert_eq!(original, digest(&[lock, main, ("target/out.rs", ""), ("objects/x.o", "")]));
        assert_ne!(original, digest(&[main, ("Cargo.lock", "c")]));
        assert_ne!(original, digest(&[("src/lib.rs", "a"), lock]));
        assert_ne!(original, digest(&[main, lock, ("abi/src/lib.rs", "")]));
    }
}
