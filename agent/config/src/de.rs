//! Hands a parsed document to serde, and gives each error its file, line and key.

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::Value;

use crate::error::{ConfigError, unknown};
use crate::json::{JsonContent, JsonNode};
use crate::keys::why_refused;

/// Reads the value of the key at `path`, such as `tuning.batch`.
pub(crate) fn read<T: DeserializeOwned>(path: &str, node: &JsonNode) -> Result<T, ConfigError> {
    let reader = NodeReader { path, node };
    T::deserialize(reader).map_err(|fault| reader.locate(fault))
}

/// Serde raises an error with no position. The innermost [`NodeReader`] that sees it adds one.
#[derive(Debug, thiserror::Error)]
enum ReadFault {
    #[error("{0}")]
    Bare(String),
    #[error(transparent)]
    Located(ConfigError),
}

impl de::Error for ReadFault {
    fn custom<T: std::fmt::Display>(cause: T) -> Self {
        Self::Bare(cause.to_string())
    }

    fn unknown_field(key: &str, valid: &'static [&'static str]) -> Self {
        Self::Bare(unknown("key", key, valid.iter().copied()))
    }
}

fn expected(what: &str) -> ReadFault {
    ReadFault::Bare(format!("expected {what}"))
}

/// Stricter than serde_json's reader: `null` is not a value, and a list is not a struct.
/// More lenient in one way: an enum's word may be in any letter case.
#[derive(Clone, Copy)]
struct NodeReader<'a> {
    path: &'a str,
    node: &'a JsonNode,
}

impl NodeReader<'_> {
    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, ReadFault> {
        seed.deserialize(self).map_err(|fault| ReadFault::Located(self.locate(fault)))
    }

    fn locate(self, fault: ReadFault) -> ConfigError {
        match fault {
            ReadFault::Located(error) => error,
            ReadFault::Bare(cause) => {
                let mut found = self.node.value().map_or("an object".into(), Value::to_string);
                found.truncate(found.floor_char_boundary(60));
                self.node.origin.error(format!("{}: {cause}, not {found}", self.path))
            }
        }
    }
}

impl<'de> Deserializer<'de> for NodeReader<'_> {
    type Error = ReadFault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        self.node.to_json().deserialize_any(visitor).map_err(de::Error::custom)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        visitor.visit_some(self)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        let value = self.node.value().and_then(Value::as_bool);
        visitor.visit_bool(value.ok_or_else(|| expected("true or false"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        match self.node.text() {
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
        let text = self.node.text().unwrap_or_default();
        match (words.iter().find(|word| word.eq_ignore_ascii_case(text)), words) {
            (Some(&word), _) => visitor.visit_enum(word.into_deserializer()),
            (None, [only]) => Err(expected(&format!("{only:?}"))),
            (None, _) => Err(expected(&format!("one of {}", words.join(", ")))),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        let items = self.node.value().and_then(Value::as_array);
        let rest = items.ok_or_else(|| expected("a list of strings"))?;
        visitor.visit_seq(Items { list: self, rest })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadFault> {
        let JsonContent::Object(rest) = &self.node.content else {
            return Err(expected("an object"));
        };
        visitor.visit_map(Members { path: self.path, rest })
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

/// The unread items of a list. An error in one is given the line of the list's key.
struct Items<'a> {
    list: NodeReader<'a>,
    rest: &'a [Value],
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = ReadFault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ReadFault> {
        let Some(item) = self.rest.split_off_first() else { return Ok(None) };
        let node = JsonNode::plain(&self.list.node.origin, item.clone());
        NodeReader { path: self.list.path, node: &node }.read(seed).map(Some)
    }
}

/// The unread members of the object at `path`.
struct Members<'a> {
    path: &'a str,
    rest: &'a [(String, JsonNode)],
}

impl<'de> de::MapAccess<'de> for Members<'_> {
    type Error = ReadFault;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ReadFault> {
        let (path, Some((key, node))) = (self.path, self.rest.first()) else { return Ok(None) };
        seed.deserialize(key.as_str().into_deserializer()).map(Some).map_err(|fault: ReadFault| {
            ReadFault::Located(node.origin.error(match why_refused(key) {
                Some(reason) => format!("{path}.{key} has no counterpart in Lockstep: {reason}"),
                None => format!("{path}: {fault}"),
            }))
        })
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, ReadFault> {
        let (key, node) = self.rest.split_off_first().expect("serde has just read its key");
        NodeReader { path: &format!("{}.{key}", self.path), node }.read(seed)
    }
}
