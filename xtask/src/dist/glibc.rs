//! Linking with an old glibc, so that the programs run on the distributions that clusters have.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};

use super::tree::{LIBRARY, PROGRAMS};
use crate::shell::{RunCommand, step};
use crate::{conda, host};

/// The oldest supported glibc: that of Red Hat Enterprise Linux 8 and Debian 10.
const OLDEST: GlibcVersion = GlibcVersion(2, 28);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GlibcVersion(u32, u32);

impl fmt::Display for GlibcVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The headers and libraries of the [`OLDEST`] glibc, from conda-forge.
pub struct Sysroot {
    prefix: PathBuf,
    root: PathBuf,
}

impl Sysroot {
    pub fn fetch() -> Result<Self> {
        let prefix = host::cache()?.join(format!("glibc-{OLDEST}"));
        let root = prefix.join(format!("{}-conda-linux-gnu/sysroot", env::consts::ARCH));
        if !root.exists() {
            ensure!(
                host::which("micromamba").is_some(),
                "fetching glibc {OLDEST} takes micromamba: install it, or pass --host-glibc"
            );
            step(format!("Fetching glibc {OLDEST}"));
            let platform = if env::consts::ARCH == "x86_64" { "64" } else { env::consts::ARCH };
            conda::create_prefix(
                &prefix,
                &[&format!("sysroot_linux-{platform}={OLDEST}"), "libgcc"],
            )?;
        }
        Ok(Self { prefix, root })
    }

    pub fn compile_flag(&self) -> String {
        format!("--sysroot={}", self.root.display())
    }

    /// `--sysroot` is not enough: Debian's gcc looks in its own directories first.
    pub fn link_flags(&self) -> [String; 4] {
        let [start, glibc, gcc] =
            [self.root.join("usr/lib64"), self.root.join("lib64"), self.prefix.join("lib")];
        [
            self.compile_flag(),
            format!("-B{}", start.display()),
            format!("-L{}", glibc.display()),
            format!("-L{}", gcc.display()),
        ]
    }

    /// Checks that each program starts on the old glibc, with the PMPI library preloaded and every
    /// symbol bound.
    pub fn check(&self, needs: GlibcVersion, products: &Path) -> Result<()> {
        ensure!(needs <= OLDEST, "the programs need glibc {needs}, and {OLDEST} was promised");
        let libraries = [self.root.join("lib64"), self.prefix.join("lib")];
        for program in PROGRAMS {
            let mut loader = Command::new(libraries[0].join(format!("ld-{OLDEST}.so")));
            loader.arg("--library-path").arg(env::join_paths(&libraries)?);
            loader.env("LD_BIND_NOW", "1").env("LD_PRELOAD", products.join(LIBRARY));
            let output = loader.arg(products.join(program)).arg("--version").output()?;
            // The loader only warns about a library that it cannot preload, so any message is a
            // failure.
            let complaint = String::from_utf8_lossy(&output.stderr);
            let works = output.status.success() && complaint.is_empty();
            ensure!(works, "{program} does not start on glibc {OLDEST}: {complaint}");
        }
        Ok(())
    }
}

/// The newest glibc that any of the files asks for.
pub fn needed_by(files: impl IntoIterator<Item = PathBuf>) -> Result<GlibcVersion> {
    let listing = Command::new("readelf").args(["--wide", "--version-info"]).args(files).read()?;
    newest_in(&listing).context("the programs name no version of glibc")
}

fn newest_in(listing: &str) -> Option<GlibcVersion> {
    let versions = listing.split("GLIBC_").skip(1).filter_map(|rest| {
        let mut numbers = rest.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        Some(GlibcVersion(numbers.next()?.ok()?, numbers.next()?.ok()?))
    });
    versions.max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let listing = "Name: GLIBC_2.3.4 Name: GLIBC_2.17\n3 (GLIBC_2.9) GLIBC_PRIVATE GCC_4.2.0";
        assert_eq!(newest_in(listing), Some(GlibcVersion(2, 17)));
    }

    #[test]
    fn the_manual_states_the_oldest() {
        assert!(include_str!("../../../docs/install.md").contains(&format!("glibc {OLDEST}")));
    }
}
