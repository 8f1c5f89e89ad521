//! JSON with `#` comments, read into a tree that knows its lines and has no repeated key.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use lockstep_text::{InputError, quote, strict, transcode};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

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
    let name = Arc::<str>::from(name);
    let at = |line: usize| ValueOrigin::File { name: name.clone(), line: line.max(1) as u32 };
    let located = |error: InputError| at(error.line.unwrap_or(1)).error(error.cause);
    let bytes = without_comments(transcode(bytes).map_err(located)?);
    let text = strict(&bytes).map_err(located)?;
    if text.trim().is_empty() {
        return Ok(JsonNode::empty_object(&at(1)));
    }
    // This first pass finds every error of syntax, and limits the depth of the second.
    if let Err(error) = serde_json::from_str::<Value>(text) {
        return Err(at(error.line()).error(explain(&error, text)));
    }
    let line_ends: Vec<usize> =
        text.match_indices('\n').map(|(_, end)| end.as_ptr().addr()).collect();
    let line_of = |part: &str| 1 + line_ends.partition_point(|&end| end < part.as_ptr().addr());
    build(text.trim(), 1, &line_of, &at)
}

/// Makes the node for `json`, which is valid, and whose key is on `line`.
/// serde_json lends each key as a slice of the document, so `line_of` can tell the key's line.
fn build(
    json: &str,
    line: usize,
    line_of: &impl Fn(&str) -> usize,
    at: &impl Fn(usize) -> ValueOrigin,
) -> Result<JsonNode, ConfigError> {
    let invalid = |error| at(line).error(error);
    if !json.starts_with('{') {
        return Ok(JsonNode::plain(&at(line), json.parse().map_err(invalid)?));
    }
    let (mut members, mut lines) = (Vec::new(), HashMap::new());
    let mut parser = serde_json::Deserializer::from_str(json);
    for (key, value) in parser.deserialize_map(RawMembers).map_err(invalid)? {
        let line = line_of(key.get());
        let key: String = serde_json::from_str(key.get()).map_err(invalid)?;
        if let Some(first) = lines.insert(key.clone(), line) {
            return Err(at(line).error(format!("duplicate key {key:?}, first on line {first}")));
        }
        members.push((key, build(value.get(), line, line_of, at)?));
    }
    Ok(JsonNode { origin: at(line), content: JsonContent::Object(members) })
}

/// Collects an object's members as they are written: in order, and with any repeated keys.
struct RawMembers;

impl<'de> Visitor<'de> for RawMembers {
    type Value = Vec<(&'de RawValue, &'de RawValue)>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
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
