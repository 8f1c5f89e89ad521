//! Maps a submitted job's ranks onto the nodes and cores that it was given.

use anyhow::Result;
use lockstep_model::{Allocation, JobMapping, Share};
use lockstep_place::map::{Host, HostCore, HostLayout, Hosts, MapProgram, MapRequest, RankMapping};
use lockstep_sys::host_name;
use lockstep_text::terminal::say;

use super::traffic::MeasuredTraffic;

/// The job's nodes. Without `slots`, each has as many as the controller reserved there.
pub fn hosts(allocation: &Allocation, slots: Option<u32>) -> Hosts {
    let host = |(index, share): (usize, &Share)| {
        // A launcher recognises its own node only by the host name.
        let name = if index == 0 { host_name() } else { share.node.clone() };
        let by_cores = share.cores.len() as u32 / allocation.cores_per_rank.max(1);
        let reserved = if allocation.has_ranks { share.ranks } else { by_cores };
        Host::new(name, slots.unwrap_or(reserved), layout_of(&share.cores))
    };
    allocation.shares.iter().enumerate().map(host).collect()
}

pub fn map<'a>(
    job: &JobMapping,
    hosts: &'a Hosts,
    programs: &[MapProgram],
) -> Result<RankMapping<'a>> {
    let request = MapRequest::new(hosts, programs, job.rules);
    let by_traffic = || -> Result<_> {
        let measured = job.traffic.as_ref().map(MeasuredTraffic::read).transpose()?;
        Ok(MapRequest { traffic: measured.as_ref().map(|it| &it.traffic), ..request }.map()?)
    };
    // The report may have gone or changed while the job waited, which is no reason to fail the job.
    by_traffic().or_else(|error| {
        let mapping = request.map()?;
        say(format_args!("{error:#}; mapping without it"));
        Ok(mapping)
    })
}

/// The layout of a real machine's cores, as the mapper takes it.
pub fn layout_of(cores: &[lockstep_model::Core]) -> HostLayout {
    let cores = cores.iter().map(|core| HostCore {
        index: core.index,
        board: 0,
        socket: core.socket,
        numa: core.numa,
        cpus: core.cpus.clone(),
    });
    HostLayout::new(cores).unwrap_or_default()
}
