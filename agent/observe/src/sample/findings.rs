//! What the live stacks of one job's ranks have shown about their functions.
//!
//! While the observer reads a stack, it has displaced one rank, and in a tightly coupled job all
//! the others soon wait for that one. Only the displaced rank is then found at its usual work, so
//! the others learn from it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::binary::FileVersion;
use crate::reading::StackPlace;

const MAX_FUNCTIONS: usize = 1 << 13;

/// A function's file, and its address in the file.
pub(super) type FileFunction = (FileVersion, u64);

/// The place in which each function has been found. `None` if in several.
#[derive(Clone, Default)]
pub(crate) struct JobFindings(Arc<Mutex<HashMap<FileFunction, Option<StackPlace>>>>);

impl JobFindings {
    pub(super) fn add(&self, function: FileFunction, place: StackPlace) {
        let mut places = self.0.lock();
        if places.len() >= MAX_FUNCTIONS && !places.contains_key(&function) {
            return;
        }
        let known = places.entry(function).or_insert(Some(place));
        *known = known.and_then(|known| match known == place {
            true => Some(place),
            false => (known.is_in_mpi() && place.is_in_mpi()).then_some(StackPlace::Library),
        });
    }

    pub(super) fn place_of(&self, function: FileFunction) -> Option<StackPlace> {
        *self.0.lock().get(&function)?
    }
}
