//! Gives every rank of a job a host and, if it is bound, cores. `docs/mapping.md` has the rules.
//!
//! ```text
//! hosts ─► ordered by distance ─► ranks assigned to hosts ─► bound to cores ─► swapped by traffic
//! ```
//!
//! ```
//! use lockstep_place::map::{HostLayout, Hosts, MapProgram, MapRequest, MapRules};
//!
//! let hosts = Hosts::from_list("a:2,b:2", &HostLayout::default()).unwrap();
//! let rules = MapRules { map_by: "node".parse().unwrap(), ..MapRules::default() };
//! let mapping = MapRequest::new(&hosts, &[MapProgram::of(3)], rules).map().unwrap();
//! let names: Vec<_> = mapping.ranks().iter().map(|rank| &mapping.host(rank).name).collect();
//! assert_eq!(names, ["a", "b", "a"]);
//! ```

mod assign;
mod binding;
mod error;
mod hostfile;
mod hosts;
mod layout;
mod limits;
mod mapping;
mod network;
mod rank;
mod rankfile;
mod request;
mod traffic;

pub use error::MapError;
pub use hostfile::HostfileFormat;
pub use hosts::{Host, Hosts};
pub use layout::{HostCore, HostLayout, HostShape, number_list};
pub use limits::MAX_MAPPED_RANKS;
pub use lockstep_model::{BindTo, Level, MapBy, MapPolicy, MapRules};
pub use mapping::RankMapping;
pub use rank::MappedRank;
pub use request::{MapProgram, MapRequest};
pub use traffic::{TrafficCost, TrafficMatrix, TrafficSaving};
