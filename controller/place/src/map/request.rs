//! The inputs of a mapping.

use lockstep_model::MapRules;

use super::hosts::Hosts;
use super::traffic::TrafficMatrix;
use crate::topology::Topology;

/// One of a job's programs.
#[derive(Clone, Debug, Default)]
pub struct MapProgram {
    /// The program's name in messages. It may be empty.
    pub name: String,
    /// The number of ranks. With `None` or 0, the mapping policy decides.
    pub ranks: Option<u32>,
    /// The program's own host list, which narrows the job's.
    pub hosts: Option<Hosts>,
}

impl MapProgram {
    /// A nameless program that may run on any host.
    pub fn of(ranks: u32) -> Self {
        Self { ranks: Some(ranks), ..Self::default() }
    }
}

/// All inputs of a mapping.
#[derive(Clone, Copy)]
pub struct MapRequest<'hosts, 'a> {
    /// The job's hosts.
    pub hosts: &'hosts Hosts,
    /// The job's programs, in rank order.
    pub programs: &'a [MapProgram],
    /// How to map and bind.
    pub rules: MapRules,
    /// The name of the launching machine, which `:NOLOCAL` leaves out.
    pub local_host: Option<&'a str>,
    /// If given, hosts are ordered by network distance.
    pub topology: Option<&'a Topology>,
    /// If given, ranks that exchange much data are put close together.
    pub traffic: Option<&'a TrafficMatrix>,
}

impl<'hosts, 'a> MapRequest<'hosts, 'a> {
    /// A request with no topology and no measured traffic.
    pub fn new(hosts: &'hosts Hosts, programs: &'a [MapProgram], rules: MapRules) -> Self {
        Self { hosts, programs, rules, local_host: None, topology: None, traffic: None }
    }
}
