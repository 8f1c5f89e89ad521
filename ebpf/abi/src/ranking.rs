//! A set-associative table of fixed size that keeps the keys with the largest sums. Only one thread
//! writes a table.

use crate::word::{Word, bounded};

/// How many rows can hold a given key.
const WAYS: usize = 4;
/// A flag in the count of a row that evicted another. The row's own key may have been evicted
/// earlier, so its totals may be partial.
const PARTIAL: u64 = 1 << 63;

#[repr(C)]
struct RankingRow {
    /// Zero while the row is free.
    key: Word,
    count: Word,
    sum: Word,
}

impl RankingRow {
    #[inline(always)]
    fn weight(&self) -> u64 {
        self.sum.get().wrapping_add(self.count.get() & !PARTIAL)
    }
}

/// What a [`Ranking`] holds for one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ranked {
    /// The packed key.
    pub key: u64,
    /// How many amounts were added.
    pub count: u64,
    /// The sum of the amounts.
    pub sum: u64,
    /// Whether the count and the sum are certain to include all of the key's amounts.
    pub is_whole: bool,
}

/// Counts and sums by key. When a set is full, a new key evicts the row with the smallest totals,
/// so that keys from a program's start-up cannot keep out those of its main loop.
#[repr(C)]
pub struct Ranking<const SETS: usize> {
    spilled_count: Word,
    spilled_sum: Word,
    sets: [[RankingRow; WAYS]; SETS],
}

impl<const SETS: usize> Ranking<SETS> {
    /// Adds an amount to a key, which must not be zero.
    #[inline(always)]
    pub fn add(&self, key: u64, amount: u64) {
        // Consecutive keys take different sets, and strided ones are scattered.
        let turn = (key / SETS as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
        let set = &self.sets[bounded(key.wrapping_add(turn) as usize) % SETS];
        let row = match set.iter().find(|row| row.key.get() == key) {
            Some(row) => row,
            None => self.make_room(set, key),
        };
        row.count.add(1);
        row.sum.add(amount);
    }

    #[inline(always)]
    fn make_room<'a>(&self, [a, b, c, d]: &'a [RankingRow; WAYS], key: u64) -> &'a RankingRow {
        let lighter =
            |x: &'a RankingRow, y: &'a RankingRow| if y.weight() < x.weight() { y } else { x };
        let row = lighter(lighter(a, b), lighter(c, d));
        let count = row.count.get() & !PARTIAL;
        self.spilled_count.add(count);
        self.spilled_sum.add(row.sum.get());
        row.count.set(if count == 0 { 0 } else { PARTIAL });
        row.sum.set(0);
        row.key.set(key);
        row
    }

    /// The rows in use, in no order.
    pub fn rows(&self) -> impl Iterator<Item = Ranked> {
        self.sets.as_flattened().iter().filter_map(|row| {
            let key = Some(row.key.get()).filter(|&key| key != 0)?;
            let count = row.count.get();
            Some(Ranked {
                key,
                count: count & !PARTIAL,
                sum: row.sum.get(),
                is_whole: count < PARTIAL,
            })
        })
    }

    /// The count and the sum of all evicted rows.
    pub fn spilled(&self) -> (u64, u64) {
        (self.spilled_count.get(), self.spilled_sum.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fresh() -> Ranking<64> {
        // SAFETY: all zeroes is an empty table.
        unsafe { core::mem::zeroed() }
    }

    #[test]
    fn consecutive_keys_fill_every_row() {
        let table = fresh();
        for key in 256..512 {
            table.add(key, key);
        }
        assert_eq!(table.spilled(), (0, 0));
        assert_eq!(table.rows().filter(|row| row.sum == row.key && row.is_whole).count(), 256);
    }

    #[test]
    fn heavy_keys_that_come_late_stay_and_nothing_is_lost() {
        let table = fresh();
        let heavy = [7000, 7064, 7128, 11_096];
        for _ in 0..10 {
            for key in 1..=5000 {
                table.add(key, 8);
            }
            for key in heavy {
                table.add(key, 1000);
            }
        }
        for key in heavy {
            let row = table.rows().find(|row| row.key == key).unwrap();
            assert_eq!((row.count, row.sum, row.is_whole), (10, 10_000, false));
        }
        let add = |(count, sum), row: Ranked| (count + row.count, sum + row.sum);
        assert_eq!(table.rows().fold(table.spilled(), add), (50_040, 440_000));
    }
}
