//! Choosing a job's nodes. The controller and the simulator both use an [`Allocator`].

mod allocation;
mod allocator;
mod reference;
mod request;
mod search;

pub use self::allocation::{LoggedJob, NodeAllocation};
pub use self::allocator::{Algorithm, Allocator};
pub use self::request::NodeRequest;
pub use self::search::Strategy;
