//! Maps a job's ranks onto the nodes and cores that it was given.

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use lockstep_agent::keeper::LAUNCHER_VARIABLES;
use lockstep_farm::mpirun::{Dialect, Mpirun};
use lockstep_model::{Allocation, Share};
use lockstep_place::map::{self, Host, Hosts, Mapping, Program, Request};

use super::{PIN, programs};
use crate::cli::map::{MappingOptions, layout_of};
use crate::terminal::say;

const RANK_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK"];
/// Keeps each argument below the kernel's limit of 128 KiB.
const SEATS_A_WORD: usize = 8192;
/// The seat of a rank that has all the job's cores on its node.
const ANYWHERE: &str = "any";

/// What `submit` has left to do.
#[derive(clap::Args)]
pub struct Plan {
    /// The first program's ranks; without them, the job is not mapped
    #[arg(long)]
    ranks: Option<u32>,
    /// The slots of each node, if they are more than its cores
    #[arg(long)]
    slots: Option<u32>,
    #[command(flatten)]
    mapping: MappingOptions,
}

impl Plan {
    pub fn is_given(&self) -> bool {
        self.ranks.is_some()
    }

    /// Adds the hosts and the programs to the launcher's command.
    pub fn apply(
        &self,
        allocation: &Allocation,
        launcher: &Mpirun,
        words: &[OsString],
        command: &mut Command,
    ) -> Result<()> {
        let mut segments = programs::split(words)?;
        segments[0].ranks = self.ranks;
        let programs: Vec<_> =
            segments.iter().map(|it| Program::of(it.ranks.unwrap_or(0))).collect();
        let hosts = self.hosts(allocation)?;
        let mapping = self.map(&hosts, &programs)?;
        let seats = seats(&mapping);

        let scratch = env::var_os("LOCKSTEP_TMPDIR").context("the job has no directory")?;
        let path = PathBuf::from(scratch).join("ranks");
        let format = match launcher.dialect {
            // For unbound ranks, versions 4 and 5 take the same.
            Dialect::OpenMpi4 | Dialect::OpenMpi5 => map::Launcher::OpenMpi4,
            Dialect::Hydra if launcher.takes_rank_map() => map::Launcher::Hydra5,
            Dialect::Hydra => map::Launcher::Hydra,
        };
        let file = mapping.unbound().rank_file(format, &path.to_string_lossy())?;
        fs::write(&path, file.text).with_context(|| format!("cannot write {}", path.display()))?;
        for (name, _) in LAUNCHER_VARIABLES {
            command.env_remove(name);
        }
        command.args(file.arguments);
        if !allocation.has_ranks {
            // Open MPI sees a slot for each rank, and would not know that they share cores.
            command.env("OMPI_MCA_mpi_yield_when_idle", "1");
        }

        for (place, segment) in segments.iter().enumerate() {
            command.args((place > 0).then_some(":"));
            command.args(["-n", &segment.ranks.unwrap_or(0).to_string()]);
            command.arg(env::current_exe()?).arg(PIN).args(&seats).arg("--").args(segment.command);
        }
        Ok(())
    }

    fn hosts(&self, allocation: &Allocation) -> Result<Hosts> {
        let own_name = nix::unistd::gethostname()?.display().to_string();
        let host = |(place, share): (usize, &Share)| {
            // Launchers know their own node only by its host name.
            let name = if place == 0 { &own_name } else { &share.node };
            let by_cores = share.cores.len() as u32 / allocation.cores_per_rank.max(1);
            let slots = if allocation.has_ranks { share.ranks } else { by_cores };
            Host::new(name, self.slots.unwrap_or(slots), layout_of(&share.cores))
        };
        Ok(allocation.shares.iter().enumerate().map(host).collect())
    }

    fn map<'a>(&self, hosts: &'a Hosts, programs: &[Program]) -> Result<Mapping<'a>> {
        let request = Request::new(hosts, programs, self.mapping.rules()?);
        let by_traffic = || -> Result<_> {
            let measured = self.mapping.traffic()?;
            Ok(Request { traffic: measured.as_ref().map(|it| &it.traffic), ..request }.map()?)
        };
        // The report may have gone or changed while the job waited, which is no reason to fail.
        by_traffic().or_else(|error| {
            let mapping = request.map()?;
            say(format_args!("{error:#}; mapping without it"));
            Ok(mapping)
        })
    }
}

/// The options that tell `pin` every rank's cores, as places among its node's.
fn seats(mapping: &Mapping) -> Vec<String> {
    let seats: Vec<String> = (mapping.ranks().iter().map(|rank| rank.cores.as_ref()))
        .map_while(|cores| cores.map(|cores| format!("{}+{}", cores.start, cores.len())))
        .collect();
    match seats.is_empty() {
        true => vec![format!("--seats={ANYWHERE}")],
        false => seats.chunks(SEATS_A_WORD).map(|it| format!("--seats={}", it.join(","))).collect(),
    }
}

/// The places of this rank's cores, unless it is unbound.
pub fn own_seat(seats: &[String]) -> Option<Range<usize>> {
    let rank = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse().ok())?;
    let (first, count) =
        seats.iter().flat_map(|word| word.split(',')).nth(rank)?.split_once('+')?;
    let (first, count): (usize, usize) = (first.parse().ok()?, count.parse().ok()?);
    Some(first..first.checked_add(count)?)
}
