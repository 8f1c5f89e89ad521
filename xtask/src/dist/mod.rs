//! `cargo xtask dist`: a Debian package and a tarball, each checked as it is made.

mod glibc;
mod tree;
mod trial;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use self::glibc::Sysroot;
use self::tree::{LIBRARY, PROGRAMS, PackageTree};
use crate::host;
use crate::shell::{RunCommand, cargo, step};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// Link with this machine's glibc, which needs no micromamba; older systems cannot run it
    #[arg(long)]
    host_glibc: bool,
    /// Pack a debug build, which is quicker to make
    #[arg(long)]
    debug: bool,
    /// Pack the programs in this directory, whatever glibc they need, and build none
    #[arg(long, value_name = "DIR", conflicts_with = "debug")]
    bin_dir: Option<PathBuf>,
    /// Then run an MPI job from each package, and from `cargo install --git`
    #[arg(long)]
    trial: bool,
}

pub fn run(options: &Args) -> Result<()> {
    let out = host::repository().join("target/dist");
    fs::create_dir_all(&out)?;
    let links_old_glibc = !options.host_glibc && options.bin_dir.is_none();
    let sysroot = links_old_glibc.then(Sysroot::fetch).transpose()?;
    let products = match &options.bin_dir {
        Some(directory) => directory.clone(),
        None => build(&out, sysroot.as_ref(), options.debug)?,
    };
    let files = PROGRAMS.into_iter().chain([LIBRARY]).map(|name| products.join(name));
    let needs = glibc::needed_by(files)?;
    if let Some(sysroot) = &sysroot {
        sysroot.check(needs, &products)?;
    }

    step("Packing");
    let scratch = tempfile::tempdir()?;
    let name = format!("lockstep-{VERSION}-{}-linux", env::consts::ARCH);
    PackageTree::stage(&products, &scratch.path().join(&name), "/usr/local")?.verify_units()?;
    let tarball = out.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--owner=root:0", "--group=root:0", "--sort=name", "-czf"]).arg(&tarball);
    tar.arg("-C").arg(scratch.path()).arg(&name).run()?;

    let deb = match host::which("dpkg-deb") {
        Some(_) => Some(deb(&products, &scratch.path().join("deb"), needs, &out)?),
        None => None,
    };
    if deb.is_none() {
        eprintln!("warning: without dpkg-deb there is no Debian package");
    }
    if options.trial {
        trial::run(&tarball, deb.as_deref(), options.debug)?;
    }
    step(format!("Made, for glibc {needs} or later:"));
    for file in deb.iter().chain([&tarball]) {
        println!("{}", file.display());
    }
    Ok(())
}

/// Builds the programs, and returns their directory.
fn build(out: &Path, sysroot: Option<&Sysroot>, debug: bool) -> Result<PathBuf> {
    step("Building");
    // Name the target explicitly, so that the linker flags do not apply to build scripts.
    let target = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    let mut cargo = cargo();
    cargo.args(["build", "--target", &target, "--target-dir"]).arg(out.join("build"));
    cargo.args((!debug).then_some("--release")).env("CARGO_PROFILE_DEV_DEBUG", "false");

    // Panic messages should not show the packager's directories.
    let hidden = [(host::home()?, "~"), (host::repository(), ".")];
    let mut flags =
        hidden.map(|(path, to)| format!("--remap-path-prefix={}={to}", path.display())).to_vec();
    if let Some(sysroot) = sysroot {
        flags.extend(sysroot.link_flags().map(|flag| format!("-Clink-arg={flag}")));
        cargo.env(format!("CFLAGS_{}", target.replace('-', "_")), sysroot.compile_flag());
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).run()?;
    Ok(out.join("build").join(target).join(if debug { "debug" } else { "release" }))
}

fn deb(products: &Path, root: &Path, glibc: glibc::GlibcVersion, out: &Path) -> Result<PathBuf> {
    let tree = PackageTree::stage(products, &root.join("usr"), "/usr")?;
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    let size = Command::new("du").args(["-sk", "--apparent-size"]).arg(root).read()?;
    let control = include_str!("../../dist/debian/control")
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", &architecture)
        .replace("@GLIBC@", &glibc.to_string())
        .replace("@SIZE@", size.split_whitespace().next().context("du printed nothing")?);
    tree.write("../DEBIAN/control", control.as_bytes(), 0o644)?;
    for script in ["postinst", "prerm", "postrm"] {
        let text = fs::read(host::repository().join("xtask/dist/debian").join(script))?;
        tree.write(&format!("../DEBIAN/{script}"), &text, 0o755)?;
    }
    tree::open_to_all(root)?;
    let file = out.join(format!("lockstep_{VERSION}_{architecture}.deb"));
    // Older releases cannot read zstd, which Ubuntu's dpkg would choose.
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(root)
        .arg(&file)
        .read()?;
    Ok(file)
}
