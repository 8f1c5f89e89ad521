//! Works out from the jobs' CPUs who lends to whom in a stretch. Pure.

use std::collections::{BTreeMap, BTreeSet};

/// One of Slurm's jobs on this node.
pub(crate) struct CoreSharer<'a> {
    pub cpus: &'a BTreeSet<usize>,
    pub is_scavenger: bool,
    /// For a main job, whether it would lend in this stretch.
    pub would_lend: bool,
}

/// A job's CPUs, and its CPU time in some interval.
pub(crate) type CpuUse<'a> = (&'a BTreeSet<usize>, f64);

/// By Slurm's job numbers.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct StretchPlan {
    /// Each main job with each scavenger that is on its cores.
    pub pairs: Vec<(u32, u32)>,
    /// The scavengers that must not run.
    pub held: BTreeSet<u32>,
}

impl StretchPlan {
    pub fn of(jobs: &BTreeMap<u32, CoreSharer>) -> Self {
        let mut plan = Self::default();
        for (&scavenger, its) in jobs.iter().filter(|(_, job)| job.is_scavenger) {
            let is_beside = |job: &CoreSharer| !job.is_scavenger && !job.cpus.is_disjoint(its.cpus);
            for (&main, job) in jobs.iter().filter(|(_, job)| is_beside(job)) {
                plan.pairs.push((main, scavenger));
                plan.held.extend((!job.would_lend).then_some(scavenger));
            }
        }
        plan
    }

    pub fn has_scavenger(&self, main: u32) -> bool {
        self.pairs.iter().any(|pair| pair.0 == main)
    }

    /// The core-seconds that each pair's scavenger has had from its main job, in an interval of
    /// `elapsed_s`. It may have cores of its own too, so that is at most what the main job left.
    pub fn lent_s(&self, jobs: &BTreeMap<u32, CpuUse>, elapsed_s: f64) -> Vec<((u32, u32), f64)> {
        let mut unbilled_s: BTreeMap<u32, f64> = jobs.iter().map(|(&id, it)| (id, it.1)).collect();
        let lent_s = |&(main, scavenger): &(u32, u32)| {
            let ((cpus, cpu_s), unbilled_s) = (jobs.get(&main)?, unbilled_s.get_mut(&scavenger)?);
            let shared = cpus.intersection(jobs[&scavenger].0).count() as f64;
            let left_s = shared * (elapsed_s - cpu_s / cpus.len().max(1) as f64);
            let lent_s = unbilled_s.min(left_s.max(0.0));
            *unbilled_s -= lent_s;
            Some(((main, scavenger), lent_s))
        };
        self.pairs.iter().filter_map(lent_s).collect()
    }

    /// Whether a scavenger can use what this job leaves.
    pub fn lends(&self, main: u32) -> bool {
        self.pairs.iter().any(|&(of, scavenger)| of == main && !self.held.contains(&scavenger))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_does_not_lend_holds_only_the_scavengers_on_its_own_cores() {
        let cpus = [&[0, 1][..], &[2], &[3], &[1, 2], &[3], &[4]]
            .map(|it| BTreeSet::from_iter(it.to_vec()));
        let job = |(id, cpus)| (id, CoreSharer { cpus, is_scavenger: id > 3, would_lend: id != 2 });
        let plan = StretchPlan::of(&(1..).zip(&cpus).map(job).collect());
        assert_eq!(plan, StretchPlan { pairs: vec![(1, 4), (2, 4), (3, 5)], held: [4].into() });
        assert_eq!([1, 2, 3].map(|main| plan.lends(main)), [false, false, true]);
        let used = (1..).zip(cpus.iter().zip([18.0, 7.0, 5.0, 3.0, 9.0, 10.0])).collect();
        assert_eq!(plan.lent_s(&used, 10.0), [((1, 4), 1.0), ((2, 4), 2.0), ((3, 5), 5.0)]);
    }
}
