//! JSON with `#` comments, read into a tree that knows its lines and has no repeated key.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::{fmt, io};

use lockstep_text::{InputError, quote, strict, transcode};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::error::{ConfigError, ValueOrigin};

/// A JSON value, with the file and line of its key.
#[derive(Clone, Debug)]
pub(crate) struct JsonNode {
    pub origin: ValueOrigin,
    pub content: JsonContent,
}

#[derive(Clone, Debug)]
pub(crate) enum JsonContent {
    Object(Vec<(String, JsonNode)>),
    /// Any other value. A list needs no lines inside it, since no key takes a list of objects.
    Plain(Value),
}

impl JsonNode {
    pub fn empty_object(origin: &ValueOrigin) -> Self {
        Self { origin: origin.clone(), content: JsonContent::Object(Vec::new()) }
    }

    pub fn plain(origin: &ValueOrigin, value: Value) -> Self {
        Self { origin: origin.clone(), content: JsonContent::Plain(value) }
    }

    /// An object's members, in the order written. Any other value has none.
    pub fn members(&self) -> impl Iterator<Item = (&str, &Self)> {
        let members =
            if let JsonContent::Object(members) = &self.content { &members[..] } else { &[] };
        members.iter().map(|(key, node)| (key.as_str(), node))
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.members().find(|&(name, _)| name == key).map(|(_, node)| node)
    }

    /// The value below a path of keys.
    pub fn at(&self, path: &[&str]) -> Option<&Self> {
        path.iter().try_fold(self, |node, key| node.get(key))
    }

    pub fn value(&self) -> Option<&Value> {
        if let JsonContent::Plain(value) = &self.content { Some(value) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        self.value()?.as_str()
    }

    pub fn to_json(&self) -> Value {
        let members = || self.members().map(|(key, node)| (key, node.to_json())).collect();
        self.value().cloned().unwrap_or_else(members)
    }
}

/// Parses a document. One with nothing but comments is an empty object.
pub(crate) fn parse(name: &str, bytes: &[u8]) -> Result<JsonNode, ConfigError> {
    let (name, line) = (Arc::<str>::from(name), Cell::new(1));
    let tree = NodeSeed { name: &name, line: &line };
    let at = |line: usize| ValueOrigin::File { name: name.clone(), line: line.max(1) as u32 };
    let located = |error: InputError| at(error.line.unwrap_or(1)).error(error.cause);
    let bytes = without_comments(transcode(bytes).map_err(located)?);
    let text = strict(&bytes).map_err(located)?;
    if text.trim().is_empty() {
        return Ok(JsonNode::empty_object(&tree.origin()));
    }
    let source = LineCounter { rest: text.as_bytes(), line: &line };
    let mut json = serde_json::Deserializer::from_reader(source);
    let root = tree.deserialize(&mut json).and_then(|node| json.end().map(|()| node));
    root.map_err(|error| at(error.line()).error(explain(&error, text)))
}

/// The cause, with the text that the parser did not expect: it may be a curly quote or a no-break
/// space, which look right in an editor.
fn explain(error: &serde_json::Error, text: &str) -> String {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let found = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
    match (cause.starts_with("expected") || cause.starts_with("key must")) && !found.is_empty() {
        true => format!("{cause}, at {}", quote(found)),
        false => cause.into(),
    }
}

fn without_comments(mut text: Vec<u8>) -> Vec<u8> {
    #[derive(Clone, Copy, PartialEq)]
    enum In {
        Json,
        String,
        Escape,
        Comment,
    }
    let mut state = In::Json;
    text.retain(|&byte| {
        state = match (state, byte) {
            (In::Json, b'#') => In::Comment,
            (In::Json, b'"') | (In::Escape, _) => In::String,
            (In::String, b'\\') => In::Escape,
            (In::String, b'"') | (In::Comment, b'\n') => In::Json,
            _ => state,
        };
        state != In::Comment
    });
    text
}

/// Gives serde_json one byte at a time, so that `line` is always the line that it is parsing.
struct LineCounter<'a> {
    rest: &'a [u8],
    line: &'a Cell<u32>,
}

impl io::Read for LineCounter<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Some(slot) = into.first_mut() else { return Ok(0) };
        let Some(&byte) = self.rest.split_off_first() else { return Ok(0) };
        *slot = byte;
        self.line.update(|line| line + u32::from(byte == b'\n'));
        Ok(1)
    }
}

/// Builds a [`JsonNode`] as serde_json parses, and refuses repeated keys.
#[derive(Clone, Copy)]
struct NodeSeed<'a> {
    name: &'a Arc<str>,
    line: &'a Cell<u32>,
}

impl NodeSeed<'_> {
    fn origin(self) -> ValueOrigin {
        ValueOrigin::File { name: self.name.clone(), line: self.line.get() }
    }
}

impl<'de> DeserializeSeed<'de> for NodeSeed<'_> {
    type Value = JsonNode;

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<JsonNode, D::Error> {
        Ok(JsonNode { origin: self.origin(), content: json.deserialize_any(self)? })
    }
}

macro_rules! plain {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<JsonContent, E> {
            Ok(JsonContent::Plain(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for NodeSeed<'_> {
    type Value = JsonContent;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON value")
    }

    plain!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<JsonContent, E> {
        Ok(JsonContent::Plain(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<JsonContent, A::Error> {
        let items = std::iter::from_fn(|| items.next_element::<Value>().transpose());
        Ok(JsonContent::Plain(items.collect::<Result<_, _>>()?))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<JsonContent, A::Error> {
        let (mut members, mut lines) = (Vec::new(), HashMap::new());
        while let Some(key) = map.next_key::<String>()? {
            let origin = self.origin();
            if let Some(first) = lines.insert(key.clone(), self.line.get()) {
                let cause = format_args!("duplicate key {key:?}, first on line {first}");
                return Err(de::Error::custom(cause));
            }
            members.push((key, JsonNode { origin, ..map.next_value_seed(self)? }));
        }
        Ok(JsonContent::Object(members))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_in_a_string_is_data() {
        let text = r##"{"a": "x\"#y\\" # "b": 1"##.to_owned() + "\n}";
        let node = parse("f", text.as_bytes()).unwrap();
        assert_eq!(node.get("a").and_then(JsonNode::text), Some(r##"x"#y\"##));
        assert!(node.get("b").is_none());
    }

    #[test]
    fn a_value_has_the_line_of_its_key() {
        let node =
            parse("f", b"\xef\xbb\xbf# caf\xe9\r\n{\"a\": 1\r\n,\r\n\t\"b\"\r\n: 2}").unwrap();
        let origins: Vec<_> = node.members().map(|(_, node)| node.origin.to_string()).collect();
        assert_eq!(origins, ["f:2", "f:4"]);
    }

    #[test]
    fn utf_16_and_bare_returns_keep_their_lines() {
        let text = "\u{feff}# x\r{\r\"é\": 1}".encode_utf16().flat_map(u16::to_le_bytes);
        let node = parse("f", &Vec::from_iter(text)).unwrap();
        assert_eq!(node.get("é").unwrap().origin.to_string(), "f:3");
    }

    #[test]
    fn what_only_looks_right_is_shown() {
        let error = |bytes: &[u8]| parse("f", bytes).unwrap_err().to_string();
        assert_eq!(error("{\n “a”: 1}".as_bytes()), "f:2: key must be a string, at \"“a”: 1}\"");
        assert_eq!(error("{\"a\":\u{a0}1}".as_bytes()), r#"f:1: expected value, at "\u{a0}1}""#);
        assert!(error(b"{\n\"a\": \"caf\xe9\"}").starts_with("f:2: the line is not UTF-8"));
        let replacement = parse("f", "{\"a\": \"\u{fffd}\"}".as_bytes()).unwrap();
        assert_eq!(replacement.get("a").and_then(JsonNode::text), Some("\u{fffd}"));
    }

    #[test]
    fn deep_nesting_is_refused() {
        for opening in ["[", "{\"a\":"] {
            let error = parse("f", opening.repeat(100_000).as_bytes()).unwrap_err();
            assert_eq!(error.to_string(), "f:1: recursion limit exceeded");
        }
    }
}
