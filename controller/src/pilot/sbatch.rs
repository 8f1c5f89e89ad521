//! Runs `sbatch` on a login node: this machine, or one that ssh reaches.

use std::io::{Seek, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use lockstep_config::{SiteSettings, SshTarget};

use super::own_program::own_program;
use super::script;

const PRODUCTS: [&str; 3] = ["lockstep", "node-agent", "liblockstep_pmpi.so"];

/// The machine on which `sbatch` runs. `None` is this one.
pub struct LoginNode(pub Option<SshTarget>);

impl LoginNode {
    /// Wraps a command so that it runs on the login node.
    fn words(&self, words: impl IntoIterator<Item = String>) -> Vec<String> {
        let Some(SshTarget { destination, port }) = &self.0 else {
            return words.into_iter().collect();
        };
        // A login shell has the site's PATH and modules, which the job inherits.
        let command = script::line(["bash", "-lc", &script::line(words)]);
        let port = port.map(|port| format!("-p{port}"));
        ["ssh".into()].into_iter().chain(port).chain([destination.clone(), command]).collect()
    }

    fn sbatch(&self, options: &[String]) -> Vec<String> {
        self.words(["sbatch".into()].into_iter().chain(options.iter().cloned()))
    }

    /// Shell text that would submit the job.
    pub fn describe(&self, options: &[String], script: &str) -> String {
        format!("{} <<'END_OF_PILOT'\n{script}END_OF_PILOT\n", script::line(self.sbatch(options)))
    }

    /// Submits the script, and returns the job's id.
    pub fn submit(&self, options: &[String], script: &str) -> Result<String> {
        let answer = last_line(&self.sbatch(options), script)?;
        // `--parsable` prints `JOB` or `JOB;CLUSTER`.
        let job = answer.split(';').next().filter(|job| job.parse::<u32>().is_ok());
        job.map(String::from).with_context(|| format!("sbatch gave no job id, but {answer:?}"))
    }

    /// Copies Lockstep into a new directory of the site's sandbox, and returns the program's path.
    pub fn stage(&self, host: &SshTarget, settings: &SiteSettings) -> Result<String> {
        let base = script::path(settings.bootstrap.default_sandbox_base.as_deref().unwrap_or("."))?;
        let make = format!("mkdir -p {base} && cd {base} && mktemp -d \"$PWD/lockstep-XXXXXX\"");
        let directory = last_line(&self.words(["sh".into(), "-c".into(), make]), "")?;
        let quoted = |path: &str| format!("\"{}\"", path.replace('\\', r"\\").replace('"', "\\\""));
        let mut batch = format!("cd {}\n", quoted(&directory));
        for product in PRODUCTS {
            let file = own_program()?.with_file_name(product);
            ensure!(file.is_file(), "cannot copy {}: it is missing", file.display());
            batch += &format!("put -p {}\n", quoted(&file.to_string_lossy()));
        }
        // `-b` alone turns on batch mode, in which sftp cannot ask for a password or a second factor.
        let mut sftp = ["sftp", "-q", "-oBatchMode=no", "-b", "-"].map(String::from).to_vec();
        sftp.extend(host.port.map(|port| format!("-P{port}")));
        sftp.push(host.destination.clone());
        last_line(&sftp, &batch)?;
        Ok(format!("{directory}/lockstep"))
    }
}

/// Runs a command on this input, and returns the last line of its output. Earlier lines may be a
/// login shell's banner.
fn last_line(words: &[String], input: &str) -> Result<String> {
    let (program, arguments) = words.split_first().context("the command is empty")?;
    let mut file = tempfile::tempfile()?;
    file.write_all(input.as_bytes()).and_then(|()| file.rewind())?;
    let output =
        Command::new(program).args(arguments).stdin(file).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default().into())
}
