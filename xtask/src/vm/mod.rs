//! `cargo xtask vm`: the end-to-end tests on another kernel, in QEMU. The guest has no network,
//! and sees the host's files read-only.

mod kernel;

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use self::kernel::Kernel;
use crate::shell::{RunCommand, display, quote, step};
use crate::test::{EndToEnd, OnMissing};
use crate::{apt, host};

const QEMU: &str = "qemu-system-x86_64";
/// Two sockets of two cores, each socket with its own memory. One thread runs all four: with more,
/// QEMU 7.2 can run a breakpoint that the guest's kernel has just patched away, and the guest dies.
const MACHINE: &str = "-accel tcg,thread=single -cpu max -m 2G -smp 4,sockets=2,cores=2,threads=1 \
    -object memory-backend-ram,id=m0,size=1G -numa node,nodeid=0,cpus=0-1,memdev=m0 \
    -object memory-backend-ram,id=m1,size=1G -numa node,nodeid=1,cpus=2-3,memdev=m1 \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -nic none -display none -monitor none -serial stdio -no-reboot";
/// `init.sh` prints this before the job's exit code.
const EXIT_MARK: &str = "LOCKSTEP-VM-EXIT ";

#[derive(clap::Args)]
pub struct Args {
    /// The version of Linux
    #[arg(long, default_value = "6.1")]
    kernel: Kernel,
    /// Where to get it [default: the Debian mirror in this machine's apt sources]
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
    /// Give up after this long
    #[arg(long, value_name = "MINUTES", default_value_t = 60)]
    timeout: u32,
    /// Build nothing, and run this shell command instead of the tests
    #[arg(long, conflicts_with = "filter")]
    command: Option<String>,
    /// Build nothing; install this Debian package in the guest, and try its services under systemd
    #[arg(long, value_name = "FILE", conflicts_with_all = ["filter", "command"])]
    package: Option<PathBuf>,
    /// Run the tests with this in their name
    #[arg(default_value = "portable")]
    filter: Vec<String>,
}

/// Boots the kernel, and fails unless the job in it succeeds.
pub fn run(options: &Args) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's programs: use x86-64");
    if host::which(QEMU).is_none() {
        apt::install(&["qemu-system-x86"])?;
    }
    let kernel = options.kernel.fetch(options.mirror.as_deref())?;
    let mut job = match (&options.command, &options.package) {
        (Some(text), _) => shell(text),
        (_, Some(package)) => try_services(package)?,
        _ => EndToEnd::prepare(OnMissing::Ignore)?.command(&options.filter)?,
    };
    job.env("LOCKSTEP_TEST_SLOW", "1").env("LOCKSTEP_TEST_GUEST", "1");
    job.env("LOCKSTEP_TEST_ROUTE", options.kernel.route());

    let mut files = vec![("job", script(&job))];
    if options.package.is_some() {
        files.push(("systemd", String::new()));
    } else if let Some(root) = options.kernel.fetch_root(options.mirror.as_deref())? {
        let directories = [root, host::repository(), host::cache()?];
        files.push(("release", directories.map(|it| format!("{}\n", it.display())).concat()));
    }
    let scratch = tempfile::tempdir()?;
    let initrd = make_initrd(&kernel, &files, scratch.path())?;
    step(format!("Booting Linux {}", options.kernel.version()));
    boot(&kernel.join("vmlinuz"), &initrd, options.timeout)
}

fn shell(text: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", text]).env("PATH", std::env::var_os("PATH").unwrap_or_default());
    shell
}

fn try_services(package: &Path) -> Result<Command> {
    apt::install(&["curl", "gcc", "libmpich-dev", "mpich", "systemd"])?;
    let missing = || format!("cannot find {}; `cargo xtask dist` makes one", package.display());
    let mut job = shell(include_str!("services.sh"));
    job.env("PACKAGE", fs::canonicalize(package).with_context(missing)?);
    job.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    Ok(job)
}

fn script(job: &Command) -> String {
    let mut script = format!("cd {} || exit\n", quote(&host::repository().to_string_lossy()));
    for (name, value) in job.get_envs() {
        let value = quote(&value.unwrap_or_default().to_string_lossy());
        script += &format!("export {}={value}\n", name.display());
    }
    script + &format!("exec {}\n", display(job))
}

/// `files` has the names and texts of the files that `init.sh` reads.
fn make_initrd(kernel: &Path, files: &[(&str, String)], scratch: &Path) -> Result<PathBuf> {
    let (tree, archive) = (scratch.join("tree"), scratch.join("initrd"));
    Command::new("cp").arg("-R").arg(kernel.join("initrd")).arg(&tree).run()?;
    files.iter().try_for_each(|(name, text)| fs::write(tree.join(name), text))?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    let mut cpio = Command::new("sh");
    cpio.args(["-c", "find . | bin/busybox cpio -o -H newc -R 0:0"]).current_dir(tree);
    cpio.stdout(File::create(&archive)?).read()?;
    Ok(archive)
}

fn boot(kernel: &Path, initrd: &Path, minutes: u32) -> Result<()> {
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", &format!("{minutes}m"), QEMU]).args(MACHINE.split_whitespace());
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initrd);
    qemu.args(["-append", "console=ttyS0 quiet panic=-1 cgroup_no_v1=all"]);
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;

    let mut exit_code = None;
    let console = BufReader::new(qemu.stdout.take().context("QEMU has no console")?);
    for line in console.split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        match line.trim_end().strip_prefix(EXIT_MARK) {
            Some(code) => exit_code = Some(code.to_owned()),
            None => println!("{}", line.trim_end()),
        }
    }
    let status = qemu.wait()?;
    match exit_code.as_deref() {
        Some("0") => Ok(()),
        Some(code) => bail!("the job in the virtual machine exited with {code}"),
        None if status.code() == Some(124) => bail!("gave up after {minutes} minutes"),
        None => bail!("the virtual machine stopped before its job ended (QEMU's {status})"),
    }
}
