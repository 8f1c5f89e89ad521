//! `topology.conf`, and what `scontrol show topology` prints.

use std::path::Path;

use lockstep_text::{CONFIGURATION_LIMIT, InputError, quote};

use super::build::{Below, SourceLine, TopologyDraft};
use super::graph::TopologyKind;

/// The most files that one topology may include, directly or not.
const MAX_INCLUDES: usize = 4096;
/// How deep includes may nest.
const MAX_INCLUDE_DEPTH: usize = 16;

/// Gives the text of an included file.
pub(super) type IncludeReader<'a> = &'a dyn Fn(&Path) -> Result<String, InputError>;

pub(super) fn parse(
    text: &str,
    file: Option<&Path>,
    read: IncludeReader,
) -> Result<TopologyDraft, InputError> {
    let mut parser =
        Parser { draft: TopologyDraft::default(), read, includes: 0, bytes: text.len() };
    parser.file(text, file, 0)?;
    Ok(parser.draft)
}

struct Parser<'a> {
    draft: TopologyDraft,
    read: IncludeReader<'a>,
    includes: usize,
    /// The bytes read so far. A file counts each time that it is included.
    bytes: usize,
}

impl Parser<'_> {
    fn file(&mut self, text: &str, file: Option<&Path>, depth: usize) -> Result<(), InputError> {
        for (line, statement) in statements(text) {
            let origin = SourceLine { file: file.map(Path::to_owned), line };
            let Some(name) = included(&statement) else {
                let pairs = Pairs::parse(&statement).map_err(|cause| origin.error(cause))?;
                self.statement(&pairs, origin)?;
                continue;
            };
            self.includes += 1;
            if depth == MAX_INCLUDE_DEPTH || self.includes > MAX_INCLUDES {
                return Err(origin.error(format!(
                    "includes form a loop, or go past {MAX_INCLUDE_DEPTH} levels or {MAX_INCLUDES} files"
                )));
            }
            let path = file.and_then(Path::parent).unwrap_or(Path::new("")).join(name);
            let text = (self.read)(&path).map_err(|error| {
                origin.error(format!("cannot include {}: {}", quote(name), error.cause))
            })?;
            self.bytes += text.len();
            if self.bytes as u64 > CONFIGURATION_LIMIT {
                let most = CONFIGURATION_LIMIT >> 20;
                return Err(origin.error(format!("includes form a loop, or go past {most} MiB")));
            }
            self.file(&text, Some(&path), depth + 1)?;
        }
        Ok(())
    }

    fn statement(&mut self, pairs: &Pairs, origin: SourceLine) -> Result<(), InputError> {
        let first = pairs.0[0].0;
        let (kind, others): (_, &[&str]) = match first.to_ascii_lowercase().as_str() {
            "switchname" => (TopologyKind::Tree, &["Nodes", "Switches", "LinkSpeed", "Level"]),
            "blockname" => (TopologyKind::Block, &["Nodes", "BlockIndex", "BlockSize"]),
            "ringname" => (TopologyKind::Ring, &["Nodes", "RingIndex", "RingSize"]),
            // `scontrol` follows a torus with a line for each shape that a job can take in it.
            "torusname" if pairs.get("PlacementDims").is_some() => return Ok(()),
            "torusname" => (TopologyKind::Torus3d, &["Nodes", "Dims"]),
            "blocksizes" => (TopologyKind::Block, &[]),
            // `scontrol` lists the groups of blocks too. They follow from the blocks.
            "aggregatedblock" => return Ok(()),
            _ => {
                return Err(origin.error(format!(
                    "a line starts with SwitchName, BlockName, BlockSizes, RingName or TorusName, \
                     not {}",
                    quote(first)
                )));
            }
        };
        let known = |key: &str| others.iter().chain([&first]).any(|k| k.eq_ignore_ascii_case(key));
        if let Some((key, _)) = pairs.0.iter().find(|(key, _)| !known(key)) {
            return Err(origin.error(format!("unknown key {} after {first}", quote(key))));
        }
        if pairs.0[1..].iter().any(|(key, _)| key.eq_ignore_ascii_case(first)) {
            return Err(origin.error(format!("{first} appears twice: give each its own line")));
        }
        self.draft.declare(kind, &origin)?;
        let value = pairs.get(first).unwrap_or_default();
        if first.eq_ignore_ascii_case("BlockSizes") {
            return self.draft.set_block_sizes(value, &origin);
        }
        if let Some(speed) = pairs.get("LinkSpeed").filter(|speed| !is_link_speed(speed)) {
            let cause =
                format!("LinkSpeed {} is not a 32-bit number, such as 100 or 2k", quote(speed));
            return Err(origin.error(cause));
        }
        // `scontrol` adds `Level`, and lists all the nodes beneath a switch beside its children.
        let printed = pairs.get("Level").is_some();
        let given =
            |key| pairs.get(key).filter(|&list| !(printed && matches!(list, "" | "(null)")));
        let below = match (given("Nodes"), given("Switches")) {
            (Some(_), Some(_)) if !printed => {
                return Err(origin.error(format!("{} has both Nodes and Switches", quote(value))));
            }
            (_, Some(switches)) => Below::Switches(switches),
            (Some(nodes), None) => Below::Nodes(nodes),
            (None, None)
                if printed || matches!(kind, TopologyKind::Block | TopologyKind::Torus3d) =>
            {
                Below::Nodes("")
            }
            (None, None) => {
                return Err(
                    origin.error(format!("{} has neither Nodes nor Switches", quote(value)))
                );
            }
        };
        self.draft.add(value, below, origin)
    }
}

/// The file's statements, each with its first line's number. Comments are removed and continued
/// lines joined.
fn statements(text: &str) -> impl Iterator<Item = (usize, String)> {
    let mut lines = (1..).zip(text.lines()).peekable();
    let all = std::iter::from_fn(move || {
        let number = lines.peek()?.0;
        let mut statement = String::new();
        for (_, line) in lines.by_ref() {
            let (content, continued) = uncomment(line);
            statement.push_str(&content);
            if !continued {
                break;
            }
        }
        Some((number, statement))
    });
    all.filter(|(_, statement)| !statement.trim().is_empty())
}

/// A line up to its comment, with escapes undone, and whether it ends in a lone backslash.
fn uncomment(line: &str) -> (String, bool) {
    let mut content = String::new();
    let mut chars = line.chars();
    while let Some(c) = chars.next().filter(|&c| c != '#') {
        if c != '\\' {
            content.push(c);
            continue;
        }
        let rest = chars.as_str();
        if !rest.starts_with('#') && matches!(rest.trim_start().chars().next(), None | Some('#')) {
            return (content, true);
        }
        content.extend(chars.next());
    }
    (content, false)
}

fn included(statement: &str) -> Option<&str> {
    let (word, file) = statement.trim().split_once(char::is_whitespace)?;
    word.eq_ignore_ascii_case("Include").then(|| file.trim().trim_matches('"'))
}

fn is_link_speed(text: &str) -> bool {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    digits.parse::<u32>().is_ok_and(|number| number.checked_mul(unit).is_some())
}

/// The `Key=value` pairs of a statement: one at least.
struct Pairs<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Pairs<'a> {
    fn parse(statement: &'a str) -> Result<Self, String> {
        let (mut pairs, mut rest) = (Vec::new(), statement.trim());
        loop {
            let (key, after) = (rest.split_once('='))
                .map(|(key, after)| (key.trim_end(), after.trim_start()))
                .filter(|(key, _)| !key.is_empty() && !key.contains(char::is_whitespace))
                .ok_or_else(|| format!("expected Key=value at {}", quote(rest)))?;
            let (value, after) = match after.strip_prefix('"') {
                Some(quoted) => (quoted.split_once('"'))
                    .ok_or_else(|| format!("the value of {} has no closing quote", quote(key)))?,
                None => after.split_once(char::is_whitespace).unwrap_or((after, "")),
            };
            if value.contains('=') {
                return Err(format!("{} has no value", quote(key)));
            }
            pairs.push((key, value));
            rest = after.trim_start();
            if rest.is_empty() {
                return Ok(Self(pairs));
            }
        }
    }

    /// The last value of a key.
    fn get(&self, key: &str) -> Option<&'a str> {
        self.0.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(key)).map(|&(_, value)| value)
    }
}
