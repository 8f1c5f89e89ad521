//! A YAML document as a tree whose values remember their lines.

use std::collections::HashMap;
use std::rc::Rc;

use lockstep_text::{InputError, quote};
use saphyr_parser::{Event, Parser, ScanError};

/// How deep lists and maps may nest.
const MAX_DEPTH: usize = 32;
/// The most YAML events (keys, values and brackets). Each takes far more memory than its text.
const MAX_EVENTS: usize = 1 << 22;
/// The most bytes that all aliases together may expand to.
const MAX_ALIASED_BYTES: usize = 64 << 20;

/// A YAML value. An alias shares the content of its anchor, so it costs nothing until it is read.
#[derive(Clone)]
pub(super) struct YamlValue {
    pub line: usize,
    content: Rc<YamlContent>,
    /// The value's approximate size in bytes with its aliases expanded.
    size: usize,
}

enum YamlContent {
    Text(String),
    List(Vec<YamlValue>),
    /// Alternating keys and values.
    Map(Vec<YamlValue>),
}

/// A list or map whose end has not been read yet.
struct Open {
    line: usize,
    anchor: usize,
    items: Vec<YamlValue>,
}

pub(super) fn parse(text: &str) -> Result<YamlValue, InputError> {
    // Text copied from a web page has no-break spaces. No name may contain one, so they are safe to
    // replace.
    let text = text.replace('\u{a0}', " ");
    let mut anchors: HashMap<usize, YamlValue> = HashMap::new();
    let (mut open, mut document, mut aliased) = (Vec::<Open>::new(), None, 0);
    for (count, event) in Parser::new_from_str(&text).enumerate() {
        let (event, span) = event.map_err(|error| explain(&error, &text))?;
        let line = span.start.line();
        if count == MAX_EVENTS {
            return Err(InputError::at(line, format!("more than {MAX_EVENTS} keys and values")));
        }
        let (value, anchor) = match event {
            Event::Scalar(text, _, anchor, _) => {
                let size = text.len() + 1;
                (
                    YamlValue {
                        line,
                        size,
                        content: Rc::new(YamlContent::Text(text.into_owned())),
                    },
                    anchor,
                )
            }
            Event::Alias(anchor) => {
                let value = anchors.get(&anchor).cloned();
                let value = value.ok_or_else(|| {
                    InputError::at(line, "an alias refers to the value that contains it")
                })?;
                aliased += value.size;
                if aliased > MAX_ALIASED_BYTES {
                    let cause =
                        format!("aliases expand to more than {} MiB", MAX_ALIASED_BYTES >> 20);
                    return Err(InputError::at(line, cause));
                }
                (value, 0)
            }
            Event::SequenceStart(..) | Event::MappingStart(..) if open.len() == MAX_DEPTH => {
                return Err(InputError::at(line, format!("nested more than {MAX_DEPTH} deep")));
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push(Open { line, anchor, items: Vec::new() });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, items }) = open.pop() else { continue };
                let size = items.iter().map(|item| item.size).sum::<usize>() + 1;
                let content =
                    if event == Event::MappingEnd { YamlContent::Map } else { YamlContent::List };
                (YamlValue { line, size, content: Rc::new(content(items)) }, anchor)
            }
            _ => continue,
        };
        if anchor > 0 {
            anchors.insert(anchor, value.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.items.push(value),
            None if value.is_null() => {}
            None if document.is_none() => document = Some(value),
            None => return Err(value.error("a second document begins: use one list")),
        }
    }
    document.ok_or_else(|| InputError::new("no topology is defined"))
}

/// Converts a parser error. The parser reports a tab at the line where the previous value began, so
/// this finds the tab's real line.
fn explain(error: &ScanError, text: &str) -> InputError {
    let line = error.marker().line();
    let mut rest = (1..).zip(text.lines()).skip(line.saturating_sub(1));
    match rest.find(|(_, text)| text.trim_start_matches(' ').starts_with('\t')) {
        Some((line, _)) if error.info().contains("tab") => {
            InputError::at(line, "the line is indented with a tab, and YAML needs spaces")
        }
        _ => InputError::at(line, error.info()),
    }
}

impl YamlValue {
    pub fn error(&self, cause: impl std::fmt::Display) -> InputError {
        InputError::at(self.line, cause)
    }

    fn is_null(&self) -> bool {
        matches!(self.text(), Ok("" | "~" | "null"))
    }

    pub fn text(&self) -> Result<&str, InputError> {
        match &*self.content {
            YamlContent::Text(text) => Ok(text.trim()),
            _ => Err(self.error("expected a single value, not a list or a map")),
        }
    }

    pub fn flag(&self) -> Result<bool, InputError> {
        match self.text()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            other => Err(self.error(format!("expected true or false, not {}", quote(other)))),
        }
    }

    pub fn list(&self) -> Result<&[YamlValue], InputError> {
        match &*self.content {
            YamlContent::List(items) => Ok(items),
            _ => Err(self.error("expected a list, whose items start with \"- \"")),
        }
    }

    /// One host list, or a list of them joined into one.
    pub fn hostlist(&self) -> Result<String, InputError> {
        let parts = self.list().unwrap_or(std::slice::from_ref(self));
        Ok(parts.iter().map(Self::text).collect::<Result<Vec<_>, _>>()?.join(","))
    }

    /// A map's values under `keys`, in that order. Any other key is an error, as is a repeat.
    pub fn fields<const N: usize>(
        &self,
        keys: [&str; N],
    ) -> Result<[Option<&YamlValue>; N], InputError> {
        let YamlContent::Map(items) = &*self.content else {
            return Err(self.error(format!("expected a map with {}", keys.join(", "))));
        };
        let mut found = [None; N];
        for [key, value] in items.as_chunks().0 {
            let name = key.text()?;
            let Some(place) = keys.iter().position(|known| known.eq_ignore_ascii_case(name)) else {
                let known = keys.join(", ");
                return Err(key.error(format!("unknown key {}: expected {known}", quote(name))));
            };
            if found[place].replace(value).is_some() {
                return Err(key.error(format!("{name} is given twice")));
            }
        }
        Ok(found.map(|value| value.filter(|value| !value.is_null())))
    }

    /// Unwraps a required field of this map, or reports that `key` is missing.
    pub fn needs<'a>(
        &self,
        key: &str,
        field: Option<&'a YamlValue>,
    ) -> Result<&'a YamlValue, InputError> {
        field.ok_or_else(|| self.error(format!("{key} is missing")))
    }
}
