//! Makes the options of `mpirun`, in each launcher's dialect, from a [`LaunchSpec`]. Pure.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use lockstep_model::{Dialect, RankFile, RankFileFormat};

use crate::job_environment::host_file_variables;
use crate::launch_spec::{AppContext, Exports, LaunchSpec, RankPlacement};
use crate::variables::{NO_BINDING, NO_MVAPICH_BINDING};

/// All that makes a launcher carry out a [`LaunchSpec`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MpirunOptions {
    /// The launcher's arguments, with the programs last.
    pub arguments: Vec<OsString>,
    /// Variables to set for the launcher.
    pub set: Vec<(&'static str, OsString)>,
    /// Variables to remove from the launcher's environment.
    pub unset: Vec<&'static str>,
    /// The path and text of a file to write before the launcher starts.
    pub file: Option<(PathBuf, String)>,
}

impl MpirunOptions {
    /// The options for a launcher of this dialect, which runs as root if `is_root`.
    pub fn new(spec: &LaunchSpec, dialect: Dialect, is_root: bool) -> Self {
        let mut options = Self::default();
        match dialect {
            Dialect::OpenMpi4 | Dialect::OpenMpi5 => options.open_mpi(spec, dialect, is_root),
            Dialect::Hydra | Dialect::Hydra5 => options.hydra(spec),
            Dialect::Srun => {}
        }
        if let RankPlacement::RankFile { file, path } = spec.placement {
            options.rank_file(file, path);
        }
        options.programs(&spec.programs);
        options
    }

    /// A shell line that shows a user how to start `ranks` ranks with a rank file saved as `FILE`.
    pub fn usage(dialect: Dialect, file: &RankFile, ranks: u32) -> String {
        let spec = LaunchSpec {
            programs: vec![AppContext { ranks, command: vec!["PROGRAM".into()] }],
            placement: RankPlacement::RankFile { file, path: "FILE".as_ref() },
            exports: Exports::Default,
            is_oversubscribed: false,
        };
        let Self { arguments, set, .. } = Self::new(&spec, dialect, false);
        let mut words: Vec<String> =
            set.iter().map(|(name, value)| format!("{name}={}", value.display())).collect();
        words.push(String::from(match dialect {
            Dialect::OpenMpi4 | Dialect::OpenMpi5 => "mpirun",
            Dialect::Hydra | Dialect::Hydra5 => "mpiexec",
            Dialect::Srun => "srun",
        }));
        for word in arguments.iter().map(|word| word.to_string_lossy()) {
            words.push(if word.contains('(') { format!("'{word}'") } else { word.into() });
        }
        words.join(" ")
    }

    fn open_mpi(&mut self, spec: &LaunchSpec, dialect: Dialect, is_root: bool) {
        const UNBOUND: [&str; 4] = ["--map-by", "slot", "--bind-to", "none"];
        if is_root {
            self.add(["--allow-run-as-root"]);
        }
        match spec.placement {
            RankPlacement::JobNodes { nodes: 1 } => {
                let ranks: u32 = spec.programs.iter().map(|program| program.ranks).sum();
                self.add(["--host", &format!("localhost:{ranks}")]);
                self.add(UNBOUND);
            }
            // The job's environment names the host file and the rsh agent.
            RankPlacement::JobNodes { .. } => self.add(UNBOUND),
            RankPlacement::RankFile { .. } => {}
            RankPlacement::Hosts { hosts, rsh_agent, scratch } => {
                let (mca, runtime, plm) = match dialect {
                    Dialect::OpenMpi4 => ("--mca", "orte", "rsh"),
                    _ => ("--prtemca", "prte", "ssh"),
                };
                // Open MPI wants its rsh agent to exist even when there is no other host to reach.
                let rsh_agent = if hosts.len() > 1 { rsh_agent } else { "false".as_ref() };
                self.add(["--host", &host_counts(hosts).join(",")]);
                self.add(UNBOUND);
                // In a batch job, Open MPI would otherwise take the job's nodes and call `srun`.
                self.add([mca, "ras", "^slurm,tm,pbs,lsf,gridengine", mca, "plm", plm]);
                self.add_with([mca, &format!("plm_{plm}_agent")], rsh_agent);
                self.add_with([mca, &format!("{runtime}_tmpdir_base")], scratch);
                self.add([mca, &format!("{runtime}_keep_fqdn_hostnames"), "1"]);
            }
        }
        if spec.is_oversubscribed {
            // Open MPI is given a slot for each rank, and cannot tell that they share cores.
            self.add(["--mca", "mpi_yield_when_idle", "1"]);
        }
        if let Exports::Only(names) = spec.exports {
            for name in names {
                self.add_with(["-x"], name);
            }
        }
    }

    fn hydra(&mut self, spec: &LaunchSpec) {
        if let RankPlacement::Hosts { hosts, rsh_agent, scratch } = spec.placement {
            // Intel MPI takes the number of ranks for each host only from a file.
            let path = scratch.join("hosts");
            // In a batch job, Hydra would otherwise take the job's nodes and call `srun`.
            self.add_with(["-rmk", "user", "-machinefile"], &path);
            self.file = Some((path, host_counts(hosts).join("\n") + "\n"));
            if hosts.len() > 1 {
                self.add_with(["-launcher", "ssh", "-launcher-exec"], rsh_agent);
            } else {
                self.add(["-launcher", "fork"]);
            }
            self.set_for_hydra_ranks(NO_BINDING);
        }
        // By default Hydra sends every variable of this node, even those that name its devices.
        match spec.exports {
            Exports::Default => {}
            Exports::Nothing => {
                self.add(["-genvnone"]);
                self.set.extend(NO_BINDING.map(|(name, value)| (name, value.into())));
            }
            Exports::Only(names) => self.add_with(["-genvlist"], names.join(",".as_ref())),
        }
    }

    fn rank_file(&mut self, file: &RankFile, path: &Path) {
        self.file = Some((path.into(), file.text.clone()));
        self.unset.extend(host_file_variables());
        match &file.format {
            RankFileFormat::OpenMpi4Slots => {
                self.add_with(["--rankfile"], path);
                // The mapping has been checked already, against slots that Open MPI does not know.
                self.add(["--oversubscribe"]);
            }
            RankFileFormat::OpenMpi5Slots { hosts } => {
                let mut map_by = OsString::from("rankfile:file=");
                map_by.push(path);
                self.add_with(["--host", hosts, "--map-by"], map_by);
                // The rank file overrides this binding. The option is still needed, or Open MPI
                // lets no two ranks share a socket.
                self.add(["--bind-to", "core:overload-allowed"]);
            }
            RankFileFormat::OpenMpiSequential => {
                // This mapper reads the default host file, and finds no nodes in a `--hostfile`.
                self.add_with(["--default-hostfile"], path);
                self.add(["--map-by", "seq", "--bind-to", "none"]);
            }
            RankFileFormat::OpenMpi5Sequential { hosts } => {
                // Version 5.0.7 finds no nodes in a default host file either.
                let mut map_by = OsString::from("seq:file=");
                map_by.push(path);
                self.add_with(["--host", hosts, "--map-by"], map_by);
                self.add(["--bind-to", "none"]);
            }
            RankFileFormat::HydraMachines { is_bound, rank_map } => {
                self.add_with(["-f"], path);
                if let Some(rank_map) = rank_map {
                    self.add(["-rankmap", rank_map]);
                }
                if *is_bound {
                    self.set_for_hydra_ranks(NO_MVAPICH_BINDING);
                }
            }
            RankFileFormat::SlurmHosts { cpu_masks } => {
                let binding = match cpu_masks {
                    Some(masks) => format!("--cpu-bind=mask_cpu:{masks}"),
                    None => "--cpu-bind=none".into(),
                };
                self.add(["--distribution=arbitrary", &binding]);
                self.set.push(("SLURM_HOSTFILE", path.into()));
            }
        }
    }

    fn programs(&mut self, programs: &[AppContext]) {
        for (index, AppContext { ranks, command }) in programs.iter().enumerate() {
            if index > 0 {
                self.add([":"]);
            }
            self.add(["-n", &ranks.to_string()]);
            self.arguments.extend_from_slice(command);
        }
    }

    fn set_for_hydra_ranks<const N: usize>(&mut self, variables: [(&str, &str); N]) {
        for (name, value) in variables {
            self.add(["-genv", name, value]);
        }
    }

    fn add<const N: usize>(&mut self, words: [&str; N]) {
        self.arguments.extend(words.map(OsString::from));
    }

    /// Adds words, and after them a value that need not be UTF-8.
    fn add_with<const N: usize>(&mut self, words: [&str; N], value: impl AsRef<OsStr>) {
        self.add(words);
        self.arguments.push(value.as_ref().into());
    }
}

/// `HOST:RANKS` for each host. A single host is written as `localhost`, which always resolves.
fn host_counts(hosts: &[(String, u32)]) -> Vec<String> {
    match hosts {
        [(_, ranks)] => vec![format!("localhost:{ranks}")],
        _ => hosts.iter().map(|(name, ranks)| format!("{name}:{ranks}")).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec<'a>(placement: RankPlacement<'a>, exports: Exports<'a>) -> LaunchSpec<'a> {
        let programs = vec![AppContext { ranks: 3, command: vec!["app".into()] }];
        LaunchSpec { programs, placement, exports, is_oversubscribed: false }
    }

    fn line(options: &MpirunOptions) -> String {
        options.arguments.join(" ".as_ref()).display().to_string()
    }

    #[test]
    fn a_submitted_job_fills_its_nodes_and_binds_nothing() {
        let spec = spec(RankPlacement::JobNodes { nodes: 1 }, Exports::Nothing);
        assert_eq!(
            line(&MpirunOptions::new(&spec, Dialect::OpenMpi4, true)),
            "--allow-run-as-root --host localhost:3 --map-by slot --bind-to none -n 3 app"
        );
        let hydra = MpirunOptions::new(&spec, Dialect::Hydra, true);
        assert_eq!(line(&hydra), "-genvnone -n 3 app");
        assert!(hydra.set.contains(&("I_MPI_PIN", "0".into())));
    }

    #[test]
    fn named_hosts_override_the_batch_job_by_arguments_alone() {
        let (hosts, names) = ([("a".into(), 2), ("b".into(), 1)], ["X".into(), "Y".into()]);
        let (rsh_agent, scratch) = ("/bin/rsh".as_ref(), "/s".as_ref());
        let placement = RankPlacement::Hosts { hosts: &hosts, rsh_agent, scratch };
        let [open_mpi, hydra] = [Dialect::OpenMpi5, Dialect::Hydra]
            .map(|it| MpirunOptions::new(&spec(placement, Exports::Only(&names)), it, false));
        assert_eq!(
            line(&open_mpi),
            "--host a:2,b:1 --map-by slot --bind-to none \
             --prtemca ras ^slurm,tm,pbs,lsf,gridengine --prtemca plm ssh \
             --prtemca plm_ssh_agent /bin/rsh --prtemca prte_tmpdir_base /s \
             --prtemca prte_keep_fqdn_hostnames 1 -x X -x Y -n 3 app"
        );
        assert_eq!(
            line(&hydra),
            "-rmk user -machinefile /s/hosts -launcher ssh -launcher-exec /bin/rsh \
             -genv I_MPI_PIN 0 -genv MV2_ENABLE_AFFINITY 0 -genv MVP_ENABLE_AFFINITY 0 \
             -genvlist X,Y -n 3 app"
        );
        assert_eq!(hydra.file, Some(("/s/hosts".into(), "a:2\nb:1\n".into())));
        assert!([open_mpi, hydra].iter().all(|it| it.set.is_empty() && it.unset.is_empty()));
    }

    #[test]
    fn a_rank_file_replaces_the_jobs_host_file() {
        let file = RankFile { text: "a\n".into(), format: RankFileFormat::OpenMpiSequential };
        let placement = RankPlacement::RankFile { file: &file, path: "F".as_ref() };
        let mut spec = LaunchSpec { is_oversubscribed: true, ..spec(placement, Exports::Nothing) };
        spec.programs.push(AppContext { ranks: 1, command: vec!["other".into()] });
        let options = MpirunOptions::new(&spec, Dialect::OpenMpi4, false);
        assert_eq!(
            line(&options),
            "--mca mpi_yield_when_idle 1 --default-hostfile F --map-by seq --bind-to none \
             -n 3 app : -n 1 other"
        );
        assert!(options.unset.contains(&"OMPI_MCA_orte_default_hostfile"));
    }

    #[test]
    fn the_usage_line_has_what_the_rank_file_cannot_say() {
        let usage = |dialect, format| {
            MpirunOptions::usage(dialect, &RankFile { text: String::new(), format }, 3)
        };
        assert_eq!(
            usage(Dialect::Srun, RankFileFormat::SlurmHosts { cpu_masks: Some("0xf,0xf0".into()) }),
            "SLURM_HOSTFILE=FILE srun --distribution=arbitrary --cpu-bind=mask_cpu:0xf,0xf0 \
             -n 3 PROGRAM"
        );
        let rank_map = Some("(vector,(0,1,1))".into());
        assert_eq!(
            usage(Dialect::Hydra5, RankFileFormat::HydraMachines { is_bound: false, rank_map }),
            "mpiexec -f FILE -rankmap '(vector,(0,1,1))' -n 3 PROGRAM"
        );
    }
}
