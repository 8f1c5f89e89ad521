//! A cluster's network: which nodes are connected to which switches.
//!
//! Switches form an acyclic graph, not a tree: a leaf of a fat tree has several parents, and a file
//! may hold disconnected networks.

mod build;
mod conf;
mod fit;
mod graph;
mod load;
mod summary;
mod yaml;

pub use self::graph::{NodeId, Switch, SwitchId, Topology, TopologyKind};
pub use self::summary::TopologySummary;
