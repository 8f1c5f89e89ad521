//! A JSON document that a message carries without parsing it.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// JSON text that is embedded in a message as it is. A report travels so: its type is defined in a
/// later crate, and the daemons that pass it on need only copy its bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RawJson(Box<RawValue>);

impl RawJson {
    /// Serializes `document`.
    pub fn of(document: &impl Serialize) -> serde_json::Result<Self> {
        serde_json::value::to_raw_value(document).map(Self)
    }

    /// The JSON text.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }
}

impl PartialEq for RawJson {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}
