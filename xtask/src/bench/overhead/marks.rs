//! The file in which a running rank records its progress. `programs/marks.h` has the layout.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};

const WRITTEN_AT: u64 = 0;
const PLANTED_AT: u64 = 8;
const RING_AT: u64 = 16;
const RING_SEGMENTS: u64 = 1 << 21;
const SEGMENT_BYTES: u64 = 12;
const PLANT_PERIOD_NS: f64 = 2e6;
const EVEN: u64 = 1;
const PROGRESS: u64 = 2;

/// The time from one mark to the next.
pub struct Segment {
    /// Whether it does the same work as all other even segments.
    pub is_even: bool,
    /// Whether it advances the job by a step.
    pub is_progress: bool,
    pub ns: u64,
    /// The part of `ns` in which another task, or the hypervisor, had the CPU.
    pub off_cpu_ns: u64,
}

pub struct MarkFile(File);

impl MarkFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create_new(path)?;
        file.set_len(RING_AT + RING_SEGMENTS * SEGMENT_BYTES)?;
        Ok(Self(file))
    }

    /// How many segments the rank has completed.
    pub fn written(&self) -> Result<u64> {
        let mut word = [0; 8];
        self.0.read_exact_at(&mut word, WRITTEN_AT)?;
        Ok(u64::from_ne_bytes(word))
    }

    /// Makes the rank take longer by this fraction, in short interruptions.
    pub fn plant(&self, cost: f64) -> Result<()> {
        let ns = (PLANT_PERIOD_NS * cost / (1.0 + cost)).round() as u64;
        Ok(self.0.write_all_at(&ns.to_ne_bytes(), PLANTED_AT)?)
    }

    /// The segments between two values of [`Self::written`].
    pub fn read(&self, numbers: Range<u64>) -> Result<Vec<Segment>> {
        let mut bytes = vec![0; ((numbers.end - numbers.start) * SEGMENT_BYTES) as usize];
        let first = numbers.start % RING_SEGMENTS;
        let until_wrap = bytes.len().min(((RING_SEGMENTS - first) * SEGMENT_BYTES) as usize);
        let (before, after) = bytes.split_at_mut(until_wrap);
        self.0.read_exact_at(before, RING_AT + first * SEGMENT_BYTES)?;
        self.0.read_exact_at(after, RING_AT)?;
        ensure!(self.written()? - numbers.start < RING_SEGMENTS, "the rank overwrote its marks");
        let segment = |words: &[[u8; 4]; 3]| {
            let [kind, ns, off_cpu_ns] = words.map(|word| u64::from(u32::from_ne_bytes(word)));
            Segment { is_even: kind & EVEN != 0, is_progress: kind & PROGRESS != 0, ns, off_cpu_ns }
        };
        Ok(bytes.as_chunks().0.as_chunks().0.iter().map(segment).collect())
    }
}
