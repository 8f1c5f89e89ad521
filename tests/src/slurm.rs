//! A real Slurm, in namespaces of its own, since its daemons listen on every address.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};

use crate::cmd;
use crate::command::Cmd;
use crate::host::{self, need_program};
use crate::prerequisite::need;
use crate::rig::Rig;

/// A cluster whose nodes, `n1` and so on, are each all of this machine. The [`Rig`] ends it.
pub struct Slurm<'rig> {
    rig: &'rig Rig,
    enter: Cmd,
}

impl<'rig> Slurm<'rig> {
    /// Starts Slurm with `settings` added to `slurm.conf`, and waits until its nodes are idle.
    pub fn start(rig: &'rig Rig, nodes: usize, settings: &[String]) -> Result<Self> {
        host::need_freezer("v1")?;
        need(std::thread::available_parallelism()?.get() >= 2, "two CPUs")?;
        for program in ["slurmd", "slurmctld", "munged", "ip"] {
            need_program(program)?;
        }
        let clients = need_program("srun")?.with_file_name("");
        let stepd = need_program("slurmstepd")?;
        fs::set_permissions(rig.path(""), Permissions::from_mode(0o755))?;
        let dir = rig.path("slurm").display().to_string();
        let names: Vec<String> = (1..=nodes).map(|node| format!("n{node}")).collect();
        configure(rig, &dir, &names, settings)?;

        let holder =
            rig.spawn(&cmd!["unshare", "-num"].running(&cmd!["sleep", "infinity"].after(
                "hostname n1; ip link set lo up; mount --bind slurm/hosts /etc/hosts
             test ! -e /dev/log || mount --bind /dev/null /dev/log
             ip link add d0 type bridge; ip address add 10.77.9.1/24 dev d0; ip link set d0 up
             touch slurm/ready",
            )))?;
        rig.eventually(|| rig.read("slurm/ready"))?;
        let path = format!("{dir}/bin:{}", std::env::var("PATH")?);
        let enter = cmd!["nsenter", "-n", "-u", "-m", "-w", "-t", holder.pid()]
            .env("SLURM_CONF", format!("{dir}/slurm.conf"))
            .env("PATH", path);
        let slurm = Self { rig, enter };

        // Slurm sees only a cgroup that the rig will remove. Its client programs are mounted where
        // any user can run them.
        let cgroup = host::new_cgroup("freezer", holder.pid())?;
        slurm.run(&cmd!["mount", "--bind", cgroup.display(), "slurm/cgroup/freezer"])?;
        slurm.run(&cmd!["mount", "--bind", clients.display(), "slurm/bin"])?;

        rig.run(&cmd!["mungekey", "--create", "--keyfile", "slurm/munge.key"])?.succeeded()?;
        let files = ["key-file", "socket", "pid-file", "seed-file"]
            .into_iter()
            .zip(["key", "socket", "pid", "seed"]);
        let files = files.map(|(flag, file)| format!("--{flag}={dir}/munge.{file}"));
        rig.spawn(&slurm.inside(&cmd!["munged", "--foreground", "--force"].args(files)))?;
        rig.eventually(|| rig.read("slurm/munge.pid"))?;
        rig.spawn(&slurm.inside(&cmd!["slurmctld", "-D"]))?;
        for name in &names {
            rig.spawn(&slurm.inside(&cmd!["slurmd", "-D", "-N", name, "-d", stepd.display()]))?;
        }
        slurm.wait_until_idle()?;
        Ok(slurm)
    }

    /// `command` wrapped to run inside the cluster's namespaces.
    pub fn inside(&self, command: &Cmd) -> Cmd {
        self.enter.clone().running(command)
    }

    /// Runs a command inside the cluster, which must succeed, and returns its output.
    pub fn run(&self, command: &Cmd) -> Result<String> {
        Ok(self.rig.run(&self.inside(command))?.succeeded()?.stdout.trim().into())
    }

    /// Waits until every node is up and has no job.
    pub fn wait_until_idle(&self) -> Result<()> {
        self.rig.eventually(|| {
            let states = self.run(&cmd!["sinfo", "--noheader", "--format=%T"])?;
            ensure!(states == "idle", "the nodes are {states}");
            Ok(())
        })
    }

    /// Waits until a job has this state, as `squeue` spells it.
    pub fn wait_for(&self, job: &str, state: &str) -> Result<()> {
        let waited = self.rig.eventually(|| {
            let now = self.run(&cmd!["squeue", "-h", "--states=all", "--format=%T", "-j", job])?;
            ensure!(now == state, "job {job} is {now}, not {state}");
            Ok(())
        });
        waited.with_context(|| self.output(job))
    }

    /// A batch job's output, from the files named `*-JOB.out`.
    pub fn output(&self, job: &str) -> String {
        let files = fs::read_dir(self.rig.path("")).into_iter().flatten().flatten();
        let own =
            files.filter(|it| it.file_name().to_string_lossy().ends_with(&format!("-{job}.out")));
        own.filter_map(|file| fs::read_to_string(file.path()).ok()).collect()
    }
}

fn configure(rig: &Rig, dir: &str, nodes: &[String], settings: &[String]) -> Result<()> {
    for subdirectory in ["bin", "state", "spool", "cgroup/freezer"] {
        fs::create_dir_all(format!("{dir}/{subdirectory}"))?;
    }
    fs::write(format!("{dir}/hosts"), format!("127.0.0.1 localhost {}\n", nodes.join(" ")))?;
    fs::write(
        format!("{dir}/cgroup.conf"),
        format!("CgroupPlugin=cgroup/v1\nCgroupMountpoint={dir}/cgroup\n"),
    )?;
    let found = rig.run(&cmd!["slurmd", "-C"])?.succeeded()?.stdout;
    let hardware = found.split_whitespace().skip(1).take(5).collect::<Vec<_>>().join(" ");
    let node =
        |(name, port)| format!("NodeName={name} NodeAddr=127.0.0.1 Port={port} {hardware}\n");
    let nodes: String = nodes.iter().zip(7001..).map(node).collect();
    let settings = settings.join("\n");
    let text = format!(
        "ClusterName=rig
         SlurmctldHost=n1(127.0.0.1)
         SlurmUser=root
         AuthInfo=socket={dir}/munge.socket
         StateSaveLocation={dir}/state
         SlurmdSpoolDir={dir}/spool/%n
         SlurmctldPidFile={dir}/slurmctld.pid
         SlurmdPidFile={dir}/%n.pid
         MailProg=/bin/true
         MessageTimeout=60
         ReturnToService=2
         ProctrackType=proctrack/cgroup
         TaskPlugin=task/affinity
         SelectType=select/cons_tres
         SelectTypeParameters=CR_Core
         SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
         {nodes}PartitionName=all Nodes=ALL Default=YES
         {settings}\n"
    );
    Ok(fs::write(format!("{dir}/slurm.conf"), text)?)
}
