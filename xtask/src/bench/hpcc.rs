//! HPCC for MPICH, built from the upstream source that apt serves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{RunCommand, step};
use crate::{apt, host};

const DIRECTORY: &str = "hpcc-mpich";
const NAME: &str = "hpcc.mpich";

/// Overrides for one of HPL's sample build settings.
const SETTINGS: &str = "
CC = mpicc.mpich
LINKER = mpicc.mpich
CCFLAGS = $(HPL_DEFS) -O2 -w
LINKFLAGS =
MPinc =
MPlib =
LAlib = -l:libblas.so.3
F2CDEFS = -DAdd_ -DF77_INTEGER=int -DStringSunStyle
";

/// The executable, if [`build`] has made it.
pub fn built() -> Option<PathBuf> {
    Some(host::cache().ok()?.join(DIRECTORY).join(NAME)).filter(|path| path.is_file())
}

pub fn build() -> Result<()> {
    let fill = |into: &Path| {
        apt::install(&["make"])?;
        step("Building HPCC for MPICH");
        let scratch = tempfile::tempdir()?;
        let source = fetch(scratch.path())?;
        let settings = fs::read_to_string(source.join("hpl/setup/Make.Linux_PII_FBLAS"))?;
        fs::write(source.join("hpl/Make.mpich"), settings + SETTINGS)?;
        Command::new("make").arg("arch=mpich").current_dir(&source).read()?;
        fs::copy(source.join("hpcc"), into.join(NAME))?;
        Ok(())
    };
    host::cached(DIRECTORY, fill).map(drop)
}

/// Unpacks the source, using package lists of its own so that the machine's are untouched.
fn fetch(scratch: &Path) -> Result<PathBuf> {
    let mut targets = Command::new("apt-get");
    targets.args(["indextargets", "--format", "deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)"]);
    fs::write(scratch.join("sources.list"), targets.arg("Identifier: Packages").read()?)?;
    fs::create_dir_all(scratch.join("lists/partial"))?;
    let apt_get = || {
        let mut apt = Command::new("apt-get");
        for (option, file) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "none"),
            ("Dir::State::Lists", "lists"),
            ("Dir::Cache", "cache"),
        ] {
            apt.arg("-o").arg(format!("{option}={}", scratch.join(file).display()));
        }
        apt.current_dir(scratch);
        apt
    };
    // A failed update is only a warning: a repository without sources fails it, and may have
    // nothing to do with HPCC.
    if let Err(error) = apt_get().arg("update").read() {
        eprintln!("warning: {error:#}");
    }
    apt_get().args(["source", "--download-only", "--tar-only", "hpcc"]).read()?;

    let mut files = fs::read_dir(scratch)?.filter_map(|file| Some(file.ok()?.path()));
    let archive = files.find(|file| file.to_string_lossy().contains(".orig.tar"));
    let source = scratch.join("source");
    fs::create_dir(&source)?;
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--strip-components=1", "--file"]);
    tar.arg(archive.context("apt-get downloaded no source of HPCC")?).current_dir(&source).run()?;
    Ok(source)
}
