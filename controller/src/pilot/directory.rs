//! A pilot's directory, which all its nodes must see. It is the controller's state directory too.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use lockstep_config::{SiteSettings, expand};
use lockstep_sys::daemon::ensure_ours;

/// The file in the directory that holds the cluster's key.
pub const KEY: &str = "cluster.key";
/// The subdirectory that holds the site's settings, for the pilot's daemons and commands.
pub const CONFIGURATION: &str = "config";

/// Chooses the directory for the pilot of this batch job, and checks it against the site's valid
/// roots. The directory is not created.
pub fn choose(given: Option<&str>, job: &str, settings: &SiteSettings) -> Result<PathBuf> {
    let directory = match given {
        Some(given) => PathBuf::from(given),
        None => {
            let base = settings.sandbox_base()?.unwrap_or_default();
            Path::new(&base).join(format!("lockstep-pilot-{job}"))
        }
    };
    let directory = resolved(&directory)?;
    let roots: Vec<&str> = settings.bootstrap.valid_roots.iter().map(|root| &**root).collect();
    let mut known = roots.iter().filter_map(|root| resolved(Path::new(&expand(root).ok()?)).ok());
    ensure!(
        roots.is_empty() || known.any(|root| directory.starts_with(root)),
        "{} is not under the site's valid roots, {}: choose another --dir",
        directory.display(),
        roots.join(", ")
    );
    Ok(directory)
}

/// Like `canonicalize`, but the last components of the path need not exist.
fn resolved(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

/// Creates the directory, and keeps other pilots out for as long as the returned file is open.
pub fn create_and_lock(directory: &Path) -> Result<File> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    // Another user could guess the default name and leave a queue there, whose jobs would run as us.
    let ours = made.and_then(|()| ensure_ours(directory));
    let lock = ours.and_then(|()| File::create(directory.join("pilot.lock")));
    let lock = lock.with_context(|| format!("cannot work in {}", directory.display()))?;
    // Other errors are ignored: parallel file systems are often mounted without locks.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another pilot is running in {}", directory.display());
    }
    Ok(lock)
}

/// Writes the settings as a directory of configuration files.
pub fn write_configuration(directory: &Path, settings: &SiteSettings) -> Result<()> {
    fs::create_dir_all(directory)?;
    let mut documents = settings.frozen().into_iter();
    Ok(documents.try_for_each(|it| fs::write(directory.join(&it.name), &it.bytes))?)
}

#[cfg(test)]
mod tests {
    use lockstep_config::{ConfigChoice, ConfigDocument, SiteCatalog};

    use super::*;

    #[test]
    fn a_directory_must_really_lie_under_a_root() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap().join("root");
        fs::create_dir(&root).unwrap();
        std::os::unix::fs::symlink(scratch.path(), root.join("out")).unwrap();
        let bootstrap =
            serde_json::json!({"valid_roots": ["$NEVER_SET", root], "default_sandbox_base": root});
        let bytes = format!(r#"{{"x": {{"bootstrap": {bootstrap}}}}}"#).into();
        let catalog =
            SiteCatalog::shipped().with(vec![ConfigDocument { name: "x".into(), bytes }]).unwrap();
        let settings = catalog.resolve(&ConfigChoice::default().site("x")).unwrap();

        assert_eq!(choose(None, "7", &settings).unwrap(), root.join("lockstep-pilot-7"));
        for outside in ["/out/a", "/new/../../a", "2/a"] {
            let given = format!("{}{outside}", root.display());
            assert!(choose(Some(&given), "7", &settings).is_err(), "{given}");
        }
    }
}
