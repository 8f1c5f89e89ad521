//! A real Slurm, in namespaces of its own, since its daemons listen on every address.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use crate::cmd;
use crate::command::Cmd;
use crate::host::{self, need_program};
use crate::hosts::TestHosts;
use crate::prerequisite::need;
use crate::rig::Rig;

/// A cluster with the nodes `n1`, `n2` and so on. The [`Rig`] ends it.
pub struct Slurm<'rig> {
    rig: &'rig Rig,
    /// Runs a command on the host of `slurmctld`.
    enter: Cmd,
}

impl<'rig> Slurm<'rig> {
    /// Starts Slurm with `settings` added to `slurm.conf`, and waits until its nodes are idle. Each
    /// node is all of this machine.
    pub fn start(rig: &'rig Rig, nodes: usize, settings: &[String]) -> Result<Self> {
        need_slurm()?;
        fs::set_permissions(rig.path(""), Permissions::from_mode(0o755))?;
        let names: Vec<String> = (1..=nodes).map(|node| format!("n{node}")).collect();
        let found = rig.run(&cmd!["slurmd", "-C"])?.succeeded()?.stdout;
        let hardware = found.split_whitespace().skip(1).take(5).collect::<Vec<_>>().join(" ");
        let node =
            |(name, port)| format!("NodeName={name} NodeAddr=127.0.0.1 Port={port} {hardware}\n");
        let lines: String = names.iter().zip(7001..).map(node).collect();
        let layout = format!("SlurmctldHost=n1(127.0.0.1)\nTaskPlugin=task/affinity\n{lines}");
        configure(rig, &layout, settings)?;
        fs::write(rig.path("slurm/hosts"), format!("127.0.0.1 localhost {}\n", names.join(" ")))?;

        let holder =
            rig.spawn(&cmd!["unshare", "-num"].running(&cmd!["sleep", "infinity"].after(
                "hostname n1; ip link set lo up; mount --bind slurm/hosts /etc/hosts
             ip link add d0 type bridge; ip address add 10.77.9.1/24 dev d0; ip link set d0 up
             touch slurm/ready",
            )))?;
        rig.eventually(|| rig.read("slurm/ready"))?;
        let enter = cmd!["nsenter", "-n", "-u", "-m", "-w", "-t", holder.pid()];
        let slurm = Self::on_host(rig, enter, holder.pid())?;
        slurm.start_controller()?;
        for name in &names {
            slurm.start_node(name, Cmd::default())?;
        }
        slurm.wait_until_idle()?;
        Ok(slurm)
    }

    /// Starts a cluster with `slurmctld` on the head, and two nodes of one core on the other hosts.
    /// Also returns, for each node, the ancestor of all its processes.
    pub(crate) fn start_on(
        rig: &'rig Rig,
        hosts: &TestHosts,
        settings: &[String],
    ) -> Result<(Self, [Pid; 2])> {
        need_slurm()?;
        let layout = "SlurmctldHost=n0\nSlurmdParameters=config_overrides\nNodeName=n[1-2] CPUs=1";
        configure(rig, layout, settings)?;
        let on_host = |host| Self::on_host(rig, hosts.on(host, &cmd![]), hosts.holder(host));
        let (slurm, reaper) = (on_host(0)?, rig.compile_plain("reaper.c", &[])?);
        slurm.start_controller()?;
        let start_node = |host| {
            let wrapper = cmd!["taskset", "-c", TestHosts::cpu_of(host)?, reaper];
            on_host(host)?.start_node(&format!("n{host}"), wrapper)
        };
        let ancestors = [start_node(1)?, start_node(2)?];
        slurm.wait_until_idle()?;
        Ok((slurm, ancestors))
    }

    /// On a real machine, Slurm sees only a cgroup that the rig will remove. Its client programs
    /// are mounted where any user can run them.
    fn on_host(rig: &'rig Rig, enter: Cmd, holder: Pid) -> Result<Self> {
        let slurm = Self { rig, enter: Self::with_settings(rig, enter)? };
        let clients = need_program("srun")?.with_file_name("");
        if !host::is_guest() {
            let cgroup = host::new_cgroup("freezer", holder)?;
            slurm.run(&cmd!["mount", "--bind", cgroup.display(), "slurm/cgroup/freezer"])?;
        }
        slurm.run(&cmd!["mount", "--bind", clients.display(), "slurm/bin"])?;
        slurm.run(&cmd!["mount", "-t", "tmpfs", "tmp", "slurm/tmp"])?;
        slurm.run(&cmd!["true"].after("test ! -e /dev/log || mount --bind /dev/null /dev/log"))?;
        Ok(slurm)
    }

    /// `command` with the variables by which it finds this Slurm.
    pub(crate) fn with_settings(rig: &Rig, command: Cmd) -> Result<Cmd> {
        let path = format!("{}:{}", rig.path("slurm/bin").display(), std::env::var("PATH")?);
        Ok(command.env("SLURM_CONF", rig.path("slurm/slurm.conf").display()).env("PATH", path))
    }

    fn start_controller(&self) -> Result<()> {
        let (rig, dir) = (self.rig, self.rig.path("slurm"));
        rig.run(&cmd!["mungekey", "--create", "--keyfile", "slurm/munge.key"])?.succeeded()?;
        let files = ["key-file", "socket", "pid-file", "seed-file"]
            .into_iter()
            .zip(["key", "socket", "pid", "seed"]);
        let files = files.map(|(flag, file)| format!("--{flag}={}/munge.{file}", dir.display()));
        rig.spawn(&self.inside(&cmd!["munged", "--foreground", "--force"].args(files)))?;
        rig.eventually(|| rig.read("slurm/munge.pid"))?;
        rig.spawn(&self.inside(&cmd!["slurmctld", "-D"])).map(drop)
    }

    fn start_node(&self, name: &str, wrapper: Cmd) -> Result<Pid> {
        let slurmd = cmd!["slurmd", "-D", "-N", name, "-d", need_program("slurmstepd")?.display()];
        Ok(self.rig.spawn(&self.inside(&wrapper.running(&slurmd)))?.pid())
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
            // A heterogeneous job has a line for each component.
            ensure!(
                !now.is_empty() && now.lines().all(|it| it == state),
                "job {job} is {now}, not {state}"
            );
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

fn need_slurm() -> Result<()> {
    host::need_freezer(if host::is_guest() { "v2" } else { "v1" })?;
    need(std::thread::available_parallelism()?.get() >= 2, "two CPUs")?;
    ["slurmd", "slurmctld", "munged", "ip"]
        .into_iter()
        .try_for_each(|it| need_program(it).map(drop))
}

/// `layout` has the lines that name the hosts.
fn configure(rig: &Rig, layout: &str, settings: &[String]) -> Result<()> {
    let dir = rig.path("slurm").display().to_string();
    for subdirectory in ["bin", "state", "spool", "tmp", "cgroup/freezer"] {
        fs::create_dir_all(format!("{dir}/{subdirectory}"))?;
    }
    // Under cgroup v2 Slurm makes its cgroups at the root, which the tests allow only in a guest.
    let cgroups = if host::is_guest() {
        fs::create_dir_all("/sys/fs/cgroup/system.slice")?;
        "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\n".into()
    } else {
        format!("CgroupPlugin=cgroup/v1\nCgroupMountpoint={dir}/cgroup\n")
    };
    fs::write(format!("{dir}/cgroup.conf"), cgroups)?;
    let settings = settings.join("\n");
    let text = format!(
        "ClusterName=rig
         SlurmUser=root
         AuthInfo=socket={dir}/munge.socket
         StateSaveLocation={dir}/state
         SlurmdSpoolDir={dir}/spool/%n
         SlurmctldPidFile={dir}/slurmctld.pid
         SlurmdPidFile={dir}/%n.pid
         TmpFS={dir}/tmp
         MailProg=/bin/true
         MessageTimeout=60
         ReturnToService=2
         ProctrackType=proctrack/cgroup
         SelectType=select/cons_tres
         SelectTypeParameters=CR_Core
         SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
         {layout}
         PartitionName=all Nodes=ALL Default=YES
         {settings}\n"
    );
    Ok(fs::write(format!("{dir}/slurm.conf"), text)?)
}
