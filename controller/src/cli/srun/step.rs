//! Works out how many ranks an `srun` line starts, and how many of them each node has room for.

use anyhow::{Context, Result, anyhow, bail, ensure};
use lockstep_launcher::SrunLine;
use lockstep_place::map::{Host, HostLayout, Hosts};

pub(super) struct Step {
    pub hosts: Hosts,
    pub ranks: u32,
}

impl Step {
    /// `variable` reads the job's environment. The error says why the ranks are not ours to lay out.
    pub fn of(line: &SrunLine, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let nodes =
            variable("SLURM_JOB_NODELIST").context("this is not inside a Slurm allocation")?;
        for name in ["SLURM_DISTRIBUTION", "SLURM_HOSTFILE"] {
            // Blocks are Slurm's default, which mapping improves on.
            if variable(name).is_some_and(|it| it != "block") {
                bail!("{name} lays them out already");
            }
        }
        let layout = HostLayout::default();
        let by_node = |name| {
            Hosts::from_slurm(&nodes, variable(name).as_deref(), &layout).map_err(|it| anyhow!(it))
        };
        let (tasks, cpus) = (by_node("SLURM_TASKS_PER_NODE")?, by_node("SLURM_JOB_CPUS_PER_NODE")?);
        let (size, number) = (tasks.len() as u32, |name| variable(name)?.parse::<u32>().ok());

        let per_node = line.tasks_per_node.or_else(|| number("SLURM_NTASKS_PER_NODE"));
        let filled = per_node.map(|it| it.saturating_mul(size));
        let ranks = line.tasks.or_else(|| number("SLURM_NTASKS")).or(filled).unwrap_or(size);
        let is_even = line.tasks_per_node.is_none() || filled == Some(ranks);
        ensure!(is_even, "`--ntasks-per-node` lays them out already");

        let each = line.cpus_per_task.or_else(|| number("SRUN_CPUS_PER_TASK")).filter(|&it| it > 1);
        let room = |(tasks, cpus): (&Host, &Host)| {
            let limits = per_node.into_iter().chain(each.map(|each| cpus.slots / each));
            Host::new(&tasks.name, limits.fold(tasks.slots, u32::min), layout.clone())
        };
        let hosts: Hosts = tasks.iter().zip(cpus.iter()).map(room).collect();
        let slots = hosts.iter().map(|it| u64::from(it.slots));
        ensure!(
            ranks >= size && slots.clone().all(|it| it > 0),
            "they do not use all of the job's nodes"
        );
        let slots: u64 = slots.sum();
        ensure!(slots >= ranks.into(), "there are {ranks}, and the job has room for {slots}");
        Ok(Self { hosts, ranks })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks and each node's room, in a job with six CPUs on one node and two on the other.
    fn step(words: &str, extra: (&str, &str)) -> Result<(u32, Vec<u32>), String> {
        let line = SrunLine::parse(&Vec::from_iter(words.split(' ').map(String::from)))?;
        let job = [
            extra,
            ("SLURM_JOB_NODELIST", "n[1-2]"),
            ("SLURM_TASKS_PER_NODE", "6,2"),
            ("SLURM_JOB_CPUS_PER_NODE", "6,2"),
            ("SLURM_NTASKS", "8"),
        ];
        let variable = |name: &str| job.iter().find(|it| it.0 == name).map(|it| it.1.into());
        let Step { hosts, ranks } = Step::of(&line, variable).map_err(|it| it.to_string())?;
        Ok((ranks, hosts.iter().map(|it| it.slots).collect()))
    }

    #[test]
    fn a_node_gets_no_more_ranks_than_its_cpus_hold() {
        assert_eq!(step("app", ("", "")), Ok((8, vec![6, 2])));
        assert_eq!(step("-n4 -c2 app", ("", "")), Ok((4, vec![3, 1])));
        assert_eq!(step("-n4 app", ("SRUN_CPUS_PER_TASK", "2")), Ok((4, vec![3, 1])));
        assert_eq!(step("-n4 --ntasks-per-node=2 app", ("", "")), Ok((4, vec![2, 2])));
    }

    #[test]
    fn a_step_of_another_shape_is_left_alone() {
        for (words, extra, why) in [
            ("-n1 app", ("", ""), "do not use all"),
            ("-n2 -c3 app", ("", ""), "do not use all"),
            ("-n9 app", ("", ""), "room for 8"),
            ("--ntasks-per-node=2 app", ("", ""), "--ntasks-per-node"),
            ("app", ("SLURM_DISTRIBUTION", "cyclic"), "SLURM_DISTRIBUTION"),
        ] {
            assert!(step(words, extra).is_err_and(|it| it.contains(why)), "{words}");
        }
    }
}
