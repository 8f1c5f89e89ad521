//! Infers a job's class and pattern from its measured MPI traffic.

use crate::profile::{CommClass, CommPattern, CommProfile};

/// A job is communication-intensive if even its busiest rank spends this share of its time in MPI.
/// The other ranks' MPI time may be only waiting for that rank, which does not load the network.
const COMM_SHARE: f64 = 0.2;
/// A message weighs this many bytes beyond its size, so that many small ones count.
const BYTES_PER_MESSAGE: f64 = 1024.0;
/// A pattern matches the point-to-point traffic if it covers this share of it.
const EXPLAINED: f64 = 0.9;
/// A job is CMC-2D if binomial and RD traffic each exceed this share of the total.
const MIXED: f64 = 0.25;

/// Accumulates a job's traffic by pattern.
#[derive(Clone, Debug)]
pub struct Recogniser {
    ranks: u32,
    /// The weight of the collectives that follow each pattern.
    collectives: [f64; CommPattern::ALL.len()],
    /// The weight of all point-to-point traffic.
    direct: f64,
    /// The part of `direct` between neighbours in a ring.
    ring: f64,
    /// The part of `direct` along a binomial tree from rank 0.
    tree: f64,
    /// The part of `direct` between ranks whose numbers differ in one bit, indexed by that bit.
    by_bit: [f64; u32::BITS as usize],
}

impl Recogniser {
    /// A recogniser for a job of `ranks` ranks.
    pub fn new(ranks: u32) -> Self {
        Self { ranks, collectives: [0.0; _], direct: 0.0, ring: 0.0, tree: 0.0, by_bit: [0.0; _] }
    }

    /// Adds what one rank sent to another.
    pub fn sent(&mut self, from: u32, to: u32, messages: u64, bytes: u64) {
        let (low, high, weight) = (from.min(to), from.max(to), weight(messages, bytes));
        if low == high {
            return;
        }
        self.direct += weight;
        if high - low == 1 || high - low == self.ranks.saturating_sub(1) {
            self.ring += weight;
        }
        if high - low == 1 << high.ilog2() {
            self.tree += weight;
        }
        if (low ^ high).is_power_of_two() {
            self.by_bit[(low ^ high).ilog2() as usize] += weight;
        }
    }

    /// Adds one rank's calls of an MPI function. Only collectives count.
    pub fn called(&mut self, function: &str, calls: u64, bytes: u64) {
        if let Some(pattern) = pattern_of(function) {
            self.collectives[pattern as usize] += weight(calls, bytes);
        }
    }

    /// The profile of the job, whose busiest rank spent `mpi_share` of its time in MPI.
    pub fn profile(&self, mpi_share: f64) -> CommProfile {
        let mut weights = self.collectives;
        weights[self.shape() as usize] += self.direct;
        let of = |pattern: CommPattern| weights[pattern as usize];
        let total: f64 = weights.iter().sum();
        let heaviest = CommPattern::ALL.into_iter().rev().max_by(|&a, &b| of(a).total_cmp(&of(b)));
        let is_mixed = of(CommPattern::Binomial).min(of(CommPattern::Rd)) > MIXED * total;
        let is_comm = self.ranks > 1 && mpi_share >= COMM_SHARE;
        CommProfile {
            class: if is_comm { CommClass::Comm } else { CommClass::Compute },
            pattern: if is_mixed { CommPattern::Cmc2d } else { heaviest.unwrap_or_default() },
        }
    }

    /// The pattern of the point-to-point traffic. Stencils and the like count as RHVD, which also
    /// weighs nearby ranks most.
    fn shape(&self) -> CommPattern {
        let explains = |weight: f64| weight >= EXPLAINED * self.direct;
        let farthest = self.by_bit.iter().rfind(|&&weight| weight > 0.0).unwrap_or(&0.0);
        if explains(self.ring) {
            CommPattern::Ring
        } else if explains(self.tree) {
            CommPattern::Binomial
        } else if explains(self.by_bit.iter().sum()) && self.by_bit[0] < 1.5 * farthest {
            CommPattern::Rd
        } else {
            CommPattern::Rhvd
        }
    }
}

fn weight(messages: u64, bytes: u64) -> f64 {
    bytes as f64 + BYTES_PER_MESSAGE * messages as f64
}

/// The algorithm that MPI libraries commonly use for a collective, in any of its forms.
fn pattern_of(function: &str) -> Option<CommPattern> {
    const FAMILIES: [(&str, CommPattern); 12] = [
        ("allgather", CommPattern::Rhvd),
        ("alltoall", CommPattern::Rhvd),
        ("neighbor_", CommPattern::Rhvd),
        ("reduce_scatter", CommPattern::Rhvd),
        ("allreduce", CommPattern::Rd),
        ("barrier", CommPattern::Rd),
        ("exscan", CommPattern::Rd),
        ("scan", CommPattern::Rd),
        ("bcast", CommPattern::Binomial),
        ("gather", CommPattern::Binomial),
        ("reduce", CommPattern::Binomial),
        ("scatter", CommPattern::Binomial),
    ];
    let name = function.strip_prefix("MPI_")?.to_ascii_lowercase();
    let blocking = name.strip_prefix('i').unwrap_or(&name);
    let family = FAMILIES.into_iter().find(|(family, _)| blocking.starts_with(family));
    family.filter(|_| blocking != "reduce_local").map(|(_, pattern)| pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pattern recognised for 16 ranks, where `megabytes(from, to)` gives their traffic.
    fn pattern(megabytes: impl Fn(u32, u32) -> u32) -> CommPattern {
        let mut job = Recogniser::new(16);
        for (from, to) in (0..16).flat_map(|from| (0..16).map(move |to| (from, to))) {
            job.sent(from, to, 0, u64::from(megabytes(from, to)) << 20);
        }
        job.called("MPI_Barrier", 100, 0);
        job.profile(0.5).pattern
    }

    #[test]
    fn point_to_point_shapes_are_told_apart() {
        let partners = |a: u32, b: u32| u32::from((a ^ b).is_power_of_two());
        assert_eq!(pattern(|a, b| u32::from(b == (a + 1) % 16)), CommPattern::Ring);
        assert_eq!(
            pattern(|a, b| u32::from(b > 0 && b - (1 << b.ilog2()) == a)),
            CommPattern::Binomial
        );
        assert_eq!(pattern(partners), CommPattern::Rd);
        assert_eq!(pattern(|a, b| partners(a, b) * 8 / (a ^ b).max(1)), CommPattern::Rhvd);
        assert_eq!(pattern(|a, b| u32::from([1, 4].contains(&a.abs_diff(b)))), CommPattern::Rhvd);
    }

    #[test]
    fn collectives_have_their_usual_patterns() {
        let pattern = |calls: &[(&str, u64)]| {
            let mut job = Recogniser::new(8);
            for &(function, count) in calls {
                job.called(function, count, 8 * count);
            }
            job.profile(0.5).pattern
        };
        assert_eq!(pattern(&[("MPI_Iallreduce", 90), ("MPI_Bcast", 10)]), CommPattern::Rd);
        assert_eq!(pattern(&[("MPI_Reduce", 9), ("MPI_Wait", 900)]), CommPattern::Binomial);
        assert_eq!(pattern(&[("MPI_Reduce_scatter_block", 9), ("MPI_Scan", 1)]), CommPattern::Rhvd);
        assert_eq!(pattern(&[("MPI_Bcast", 70), ("MPI_Allreduce", 30)]), CommPattern::Cmc2d);
        assert_eq!(pattern(&[]), CommPattern::Rhvd);
    }

    #[test]
    fn the_class_follows_the_busiest_rank() {
        assert_eq!(Recogniser::new(4).profile(0.1).class, CommClass::Compute);
        assert_eq!(Recogniser::new(4).profile(0.4).class, CommClass::Comm);
        assert_eq!(Recogniser::new(1).profile(0.9).class, CommClass::Compute);
    }
}
