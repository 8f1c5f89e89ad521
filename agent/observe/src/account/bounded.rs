//! A size limit for the maps whose keys a rank controls, such as call sites and peers.

use std::collections::BTreeMap;

/// The most keys that a rank's account keeps in any one map.
pub(crate) const MAX_KEYS: usize = 2048;

/// The value for a key, unless the key is new and the map is full.
pub(super) fn room_for<K: Ord, V: Default>(map: &mut BTreeMap<K, V>, key: K) -> Option<&mut V> {
    if map.len() >= MAX_KEYS && !map.contains_key(&key) {
        return None;
    }
    Some(map.entry(key).or_default())
}
