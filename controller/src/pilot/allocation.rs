//! The nodes and the time that a batch system has given to a pilot.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_config::{SiteSettings, VariantGroup};
use lockstep_launcher::{BatchAllocation, SlurmAllocation, slurm_options};
use lockstep_place::hostlist;
use lockstep_sys::host_name;
use lockstep_text::{self as text, InputError, units};
use tokio::process::Command;

/// How long a busy Slurm may take to answer.
const SQUEUE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchSystem {
    Slurm,
    Pbs,
    /// No batch job: the pilot has only this machine.
    None,
}

#[derive(Debug, PartialEq, Eq)]
pub struct PilotNode {
    pub name: String,
    /// The most cores to use. Set under PBS, where the node itself cannot tell.
    pub cores: Option<usize>,
    /// Whether this process runs on the node.
    pub is_here: bool,
}

pub struct PilotAllocation {
    pub system: BatchSystem,
    /// The batch job's id, or else this process's.
    pub job: String,
    pub nodes: Vec<PilotNode>,
    /// The whole time limit, if the batch system gives it in a variable, as PBS does.
    pub stated_limit: Option<Duration>,
}

/// Whether this process runs in a Slurm or PBS job.
pub fn is_present() -> bool {
    match BatchAllocation::current() {
        Some(BatchAllocation::Slurm(slurm)) => slurm.job.is_some(),
        other => other.is_some(),
    }
}

impl PilotAllocation {
    /// The allocation of the batch job that we are in, or else this machine alone.
    pub fn find() -> Result<Self> {
        let (host, pid) = (host_name(), std::process::id().to_string());
        match BatchAllocation::current() {
            Some(BatchAllocation::Slurm(SlurmAllocation {
                job: Some(job),
                node_list,
                own_node,
                ..
            })) => {
                let list =
                    node_list.context("SLURM_JOB_ID is set, but SLURM_JOB_NODELIST is not")?;
                let here = own_node.unwrap_or(host);
                let node = |name: String| PilotNode { is_here: name == here, name, cores: None };
                let names = hostlist::expand(&list).context("SLURM_JOB_NODELIST")?;
                let nodes = names.into_iter().map(node).collect();
                Ok(Self { system: BatchSystem::Slurm, job, nodes, stated_limit: None })
            }
            Some(BatchAllocation::Pbs(pbs)) => {
                let nodes = text::read(&pbs.node_file, text::CONFIGURATION_LIMIT)
                    .and_then(|text| parse_node_file(&text, pbs.chunk_cores, &host))
                    .map_err(|error| error.in_file(&pbs.node_file))?;
                // The id becomes part of a directory's name.
                let job = pbs.job.filter(|job| !job.contains('/')).unwrap_or(pid);
                Ok(Self { system: BatchSystem::Pbs, job, nodes, stated_limit: pbs.time_limit })
            }
            _ => {
                let nodes = vec![PilotNode { name: host, cores: None, is_here: true }];
                Ok(Self { system: BatchSystem::None, job: pid, nodes, stated_limit: None })
            }
        }
    }

    /// Asks Slurm how much time the job has left. Suspension and `scontrol update` can change that.
    pub async fn time_left(&self) -> Result<Option<Duration>> {
        if self.system != BatchSystem::Slurm {
            return Ok(None);
        }
        let mut squeue = Command::from(slurm_options::squeue_time_left(&self.job));
        let output = tokio::time::timeout(SQUEUE_TIMEOUT, squeue.kill_on_drop(true).output()).await;
        let output = output.context("squeue does not answer")?.context("cannot run squeue")?;
        let listing = String::from_utf8_lossy(&output.stdout);
        parse_time_left(&self.job, &listing).with_context(|| {
            format!(
                "squeue said {:?}",
                format!("{listing}{}", String::from_utf8_lossy(&output.stderr))
            )
        })
    }
}

/// Finds a job's time left in `squeue`'s output; `Some(None)` means no limit. The output can list
/// other jobs: the last job of an array has the array's id, for which `squeue` lists them all.
fn parse_time_left(job: &str, listing: &str) -> Option<Option<Duration>> {
    let mut rows = listing.lines().filter_map(|row| row.trim().split_once(' '));
    match rows.find(|&(id, _)| id == job)?.1 {
        "UNLIMITED" | "NOT_SET" => Some(None),
        // The job is past its limit.
        "INVALID" | "0:00" => Some(Some(Duration::ZERO)),
        left => units::time_limit(left).ok().map(Some),
    }
}

/// A PBS node file names a host once for each MPI process. Without `mpiprocs` that is once for
/// each chunk, and a chunk has `NCPUS` cores; the first chunk's figure is all that PBS gives.
fn parse_node_file(
    text: &str,
    chunk: Option<usize>,
    host: &str,
) -> Result<Vec<PilotNode>, InputError> {
    let short = |name: &str| name.split('.').next().unwrap_or(name).to_ascii_lowercase();
    let (mut counts, mut index) = (Vec::<(&str, usize)>::new(), HashMap::new());
    for (line, name) in text::lines(text).filter(|(_, line)| !line.starts_with('#')) {
        hostlist::check_name(name).map_err(|cause| InputError::at(line, cause))?;
        if name.starts_with('-') {
            return Err(InputError::at(line, "a host's name cannot start with -"));
        }
        let at = *index.entry(name.to_ascii_lowercase()).or_insert(counts.len());
        match counts.get_mut(at) {
            Some((_, count)) => *count += 1,
            None => counts.push((name, 1)),
        }
    }
    if counts.is_empty() {
        return Err(InputError::new("the file names no host"));
    }
    let node = |(name, count): (&str, usize)| PilotNode {
        name: name.into(),
        cores: Some(count.max(chunk.unwrap_or(1))),
        is_here: short(name) == short(host),
    };
    Ok(counts.into_iter().map(node).collect())
}

/// Checks that `count` nodes are enough for the site's layout, and returns a test of whether the
/// layout lets jobs use the node at an index.
pub fn working_nodes(
    count: usize,
    settings: &SiteSettings,
) -> Result<impl Fn(usize) -> bool + use<>> {
    let shared = settings.shared_nodes();
    let layout = settings.variant(VariantGroup::Layout).unwrap_or_default();
    let mentioned = shared.keys().next_back().map_or(0, |last| last + 1);
    let least = mentioned.max(1 + shared.values().filter(|&&shared| !shared).count());
    ensure!(count >= least, "the layout {layout} needs {least} nodes, not {count}");
    Ok(move |node| shared.get(&node).is_none_or(|&shared| shared))
}

#[cfg(test)]
mod tests {
    use lockstep_config::{ConfigChoice, SiteCatalog};

    use super::*;

    #[test]
    fn a_node_file_counts_lines_or_chunks() {
        let node = |name: &str, cores, is_here| PilotNode {
            name: name.into(),
            cores: Some(cores),
            is_here,
        };
        let nodes = parse_node_file("b.x\r\n\r\n\ta \r\nB.X\r\n", None, "b").unwrap();
        assert_eq!(nodes, [node("b.x", 2, true), node("a", 1, false)]);
        assert_eq!(parse_node_file("a\n", Some(8), "b").unwrap(), [node("a", 8, false)]);
        for (bad, line) in [("", None), ("a\nb c", Some(2)), ("-v", Some(1))] {
            assert_eq!(parse_node_file(bad, None, "a").unwrap_err().line, line, "{bad}");
        }
    }

    #[test]
    fn the_time_left_is_this_jobs() {
        let listing = "8 9:59\n7 1-02:03:04\n9 UNLIMITED\n10 INVALID\n";
        let left = |job| parse_time_left(job, listing).map(|left| left.map(|left| left.as_secs()));
        let expected = [Some(Some(599)), Some(Some(93_784)), Some(None), Some(Some(0)), None];
        assert_eq!(["8", "7", "9", "10", "1"].map(left), expected);
    }

    #[test]
    fn a_dedicated_node_needs_another() {
        let choice = ConfigChoice::default().variant("layout=dedicated".parse().unwrap());
        let settings = SiteCatalog::shipped().resolve(&choice).unwrap();
        assert!(working_nodes(1, &settings).is_err());
        assert_eq!([0, 1].map(working_nodes(2, &settings).unwrap()), [false, true]);
    }
}
