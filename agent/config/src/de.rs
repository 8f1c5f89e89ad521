//! Lets serde read a parsed document, and gives each of its errors a file, line and key.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::error::{ConfigError, unknown};
use crate::json::{JsonContent, JsonNode};
use crate::keys::why_refused;

/// Reads the value of the key at `path`, such as `tuning.batch`.
pub(crate) fn read<T: DeserializeOwned>(path: &str, node: &JsonNode) -> Result<T, ConfigError> {
    serde_path_to_error::deserialize(node.clone()).map_err(|error| {
        let (mut keys, mut node, mut item) = (vec![path], node, None);
        for segment in error.path() {
            match segment {
                Segment::Map { key } => {
                    keys.push(key);
                    node = node.get(key).unwrap_or(node);
                }
                Segment::Seq { index } => item = node.value().and_then(|list| list.get(index)),
                Segment::Enum { .. } | Segment::Unknown => {}
            }
        }
        let (path, parent) = (keys.join("."), keys[..keys.len() - 1].join("."));
        node.origin.error(match error.inner() {
            ReadFault::Refused(reason) => {
                format!("{path} has no counterpart in Lockstep: {reason}")
            }
            ReadFault::UnknownKey(cause) => format!("{parent}: {cause}"),
            ReadFault::WrongValue(cause) => {
                let found = item.or(node.value()).map_or("an object".into(), Value::to_string);
                format!("{path}: {cause}, not {}", &found[..found.floor_char_boundary(60)])
            }
        })
    })
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) enum ReadFault {
    /// A key of RADICAL-Pilot's that would have no effect, with the reason.
    Refused(&'static str),
    UnknownKey(String),
    WrongValue(String),
}

impl de::Error for ReadFault {
    fn custom<T: std::fmt::Display>(cause: T) -> Self {
        Self::WrongValue(cause.to_string())
    }

    fn unknown_field(key: &str, valid: &'static [&'static str]) -> Self {
        match why_refused(key) {
            Some(reason) => Self::Refused(reason),
            None => Self::UnknownKey(unknown("key", key, valid.iter().copied())),
        }
    }
}

fn expected(what: &str) -> ReadFault {
    ReadFault::WrongValue(format!("expected {what}"))
}

impl IntoDeserializer<'_, ReadFault> for JsonNode {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// serde_json's own reader would take `null` for an absent key and a list for a struct's fields,
/// and would refuse a word in upper case. This one does none of that.
impl<'de> Deserializer<'de> for JsonNode {
    type Error = ReadFault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        self.to_json().deserialize_any(visitor).map_err(de::Error::custom)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        visitor.visit_some(self)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        let value = self.value().and_then(Value::as_bool);
        visitor.visit_bool(value.ok_or_else(|| expected("true or false"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        match self.text() {
            None => Err(expected("a string")),
            Some(text) if text.contains('\0') => Err(expected("no NUL")),
            Some(text) => visitor.visit_str(text),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadFault> {
        let text = self.text().unwrap_or_default();
        match (words.iter().find(|word| word.eq_ignore_ascii_case(text)), words) {
            (Some(&word), _) => visitor.visit_enum(word.into_deserializer()),
            (None, [only]) => Err(expected(&format!("{only:?}"))),
            (None, _) => Err(expected(&format!("one of {}", words.join(", ")))),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        let items = self.value().and_then(Value::as_array);
        let items = items.ok_or_else(|| expected("a list of strings"))?;
        let nodes = items.iter().map(|item| Self::plain(&self.origin, item.clone()));
        visitor.visit_seq(SeqDeserializer::new(nodes))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        let JsonContent::Object(members) = self.content else { return Err(expected("an object")) };
        visitor.visit_map(MapDeserializer::new(members.into_iter()))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadFault> {
        self.deserialize_map(visitor)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct identifier ignored_any
    }
}
