//! Linux as Lockstep uses it: clocks, processes, perf events, hardware, users and daemon set-up.

pub mod affinity;
pub mod cgroup;
pub mod clock;
pub mod daemon;
pub mod hardware;
pub mod heap;
pub mod os;
pub mod perf;
pub mod priority;
pub mod process;
pub mod remote;
pub mod schedstat;
pub mod users;

/// A number that others cannot guess, from the kernel's generator.
pub fn random() -> u64 {
    getrandom::u64().expect("Linux has had getrandom(2) since 3.17")
}

/// This machine's name. Bytes that are not UTF-8 are replaced.
pub fn host_name() -> String {
    let name = nix::unistd::gethostname().expect("the buffer holds HOST_NAME_MAX bytes");
    name.to_string_lossy().into_owned()
}
