//! Host files: Open MPI's, Hydra's and PBS's.

use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;

use lockstep_text::{self as text, InputError, quote};

use super::hosts::{
    Host, HostTurn, Hosts, check_name, is_ipv6, slot_count, split_address, split_count,
};
use super::layout::MAX_CORES;
use super::{HostLayout, HostShape};
use crate::hostlist::{self, MAX_NAMES};

/// The most distinct host layouts in one file.
const MAX_LAYOUTS: usize = 1024;
/// The most cores in all distinct layouts together.
const MAX_LAYOUT_CORES: usize = 1 << 20;

/// The syntax of a host file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostfileFormat {
    /// `[user@]host [key=value ...]`. A PBS node file is one of these, with no keys.
    OpenMpi,
    /// `host[:count] [key=value ...]`. Ranks are assigned line by line, even if a host appears on
    /// several lines.
    Hydra,
}

impl FromStr for HostfileFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "openmpi" | "pbs" => Ok(Self::OpenMpi),
            "hydra" => Ok(Self::Hydra),
            _ => Err("expected openmpi, hydra or pbs"),
        }
    }
}

impl Hosts {
    /// Reads a host file; see [`parse`](Self::parse).
    pub fn load(
        path: &Path,
        format: Option<HostfileFormat>,
        layout: &HostLayout,
    ) -> Result<Self, InputError> {
        let text = text::read(path, text::CONFIGURATION_LIMIT)?;
        Self::parse(&text, format, layout).map_err(|error| error.in_file(path))
    }

    /// Parses the text of a host file. Each host has `layout` unless its line says otherwise.
    ///
    /// Without a `format`, the file is taken as Hydra's if it uses syntax that only Hydra has.
    pub fn parse(
        text: &str,
        format: Option<HostfileFormat>,
        layout: &HostLayout,
    ) -> Result<Self, InputError> {
        let text = without_comments(text)?;
        if text.trim().is_empty() {
            return Err(InputError::new("no host is named"));
        }
        let is_hydra = |(_, line)| HostLine::split(line).is_ok_and(|line| line.is_hydra());
        let format = format.unwrap_or_else(|| match text::lines(&text).any(is_hydra) {
            true => HostfileFormat::Hydra,
            false => HostfileFormat::OpenMpi,
        });
        let hosts = Self::default();
        let mut reader =
            HostfileReader { format, layout, hosts, layouts: HashMap::new(), mentions: 0 };
        for (number, line) in text::lines(&text) {
            let read = HostLine::split(line).and_then(|line| reader.read(&line));
            read.map_err(|cause| InputError::at(number, cause))?;
        }
        Ok(reader.hosts)
    }
}

/// Drops `#`, `//` and `/* */` comments, keeping the line numbers.
fn without_comments(mut text: &str) -> Result<String, InputError> {
    let mut kept = String::with_capacity(text.len());
    while let Some(at) = text.find(['#', '/']) {
        kept.push_str(&text[..at]);
        text = &text[at..];
        if let Some(inside) = text.strip_prefix("/*") {
            let Some((comment, rest)) = inside.split_once("*/") else {
                return Err(InputError::at(kept.split('\n').count(), "this /* has no */"));
            };
            kept.push(' ');
            kept.extend(comment.matches('\n'));
            text = rest;
        } else if text.starts_with('#') || text.starts_with("//") {
            text = &text[text.find('\n').unwrap_or(text.len())..];
        } else {
            kept.push('/');
            text = &text[1..];
        }
    }
    Ok(kept + text)
}

/// One line, split into its hosts and `key=value` pairs. Keys are in lower case, with `_` for `-`.
struct HostLine<'a> {
    hosts: &'a str,
    keys: Vec<(String, &'a str)>,
}

impl<'a> HostLine<'a> {
    fn split(line: &'a str) -> Result<Self, String> {
        let word = |text: &'a str| {
            let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            (word, rest.trim_start())
        };
        let (hosts, mut rest) = word(line);
        let mut keys = Vec::new();
        while !rest.is_empty() {
            let pair = rest.split_once('=').map(|(key, after)| (key.trim_end(), after));
            let (key, after) = (pair.filter(|(key, _)| !key.contains(char::is_whitespace)))
                .ok_or_else(|| format!("expected KEY=VALUE, not {}", quote(word(rest).0)))?;
            let value;
            (value, rest) = word(after.trim_start());
            keys.push((key.to_ascii_lowercase().replace('-', "_"), value));
        }
        Ok(Self { hosts, keys })
    }

    fn is_hydra(&self) -> bool {
        let name = self.hosts.rsplit(['@', '^']).next().unwrap_or_default();
        let after_address = split_address(name).map_or(name, |(_, rest)| rest);
        after_address.contains(':') && !is_ipv6(name)
            || self.keys.iter().any(|(key, _)| matches!(key.as_str(), "binding" | "user" | "ifhn"))
    }
}

/// The attributes that a line gives its hosts.
#[derive(Default)]
struct HostAttributes<'a> {
    user: Option<&'a str>,
    port: Option<u16>,
    slots: Option<u32>,
    max_slots: Option<u32>,
    shape: HostShape,
    cpu_set: Option<&'a str>,
}

impl<'a> HostAttributes<'a> {
    fn set(&mut self, format: HostfileFormat, key: &str, value: &'a str) -> Result<(), String> {
        let count = || slot_count(value).map(Some).map_err(|cause| format!("{key}: {cause}"));
        if format == HostfileFormat::Hydra {
            match key {
                "user" => self.user = Some(value),
                // Ignored: the mapping decides the binding, and the launcher chooses the interface.
                "binding" | "ifhn" => {}
                _ => {
                    return Err(format!(
                        "{} is not a key of a Hydra file, which has HOST:COUNT, binding= and user=",
                        quote(key)
                    ));
                }
            }
            return Ok(());
        }
        match key {
            "slots" | "cpu" | "count" => self.slots = count()?,
            "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                self.max_slots = count()?.filter(|&limit| limit > 0);
            }
            "boards" => self.shape.boards = count()?,
            "sockets" | "sockets_per_board" => self.shape.sockets = count()?,
            "numa" | "numa_per_socket" => self.shape.numa = count()?,
            "cores" | "cores_per_socket" => self.shape.cores = count()?,
            "cpu_set" => self.cpu_set = Some(value),
            "username" | "user_name" => self.user = Some(value),
            "port" => {
                let fault = || format!("port: expected 1 to 65535, not {}", quote(value));
                self.port = Some(value.parse().ok().filter(|&port| port > 0).ok_or_else(fault)?);
            }
            _ => {
                return Err(format!(
                    "unknown key {}: use slots, max_slots, boards, sockets, numa, cores, cpu_set, \
                     username or port",
                    quote(key)
                ));
            }
        }
        Ok(())
    }
}

struct HostfileReader<'a> {
    format: HostfileFormat,
    layout: &'a HostLayout,
    hosts: Hosts,
    layouts: HashMap<(HostShape, Option<&'a str>), HostLayout>,
    mentions: usize,
}

impl<'a> HostfileReader<'a> {
    fn read(&mut self, line: &HostLine<'a>) -> Result<(), String> {
        let mut attributes = HostAttributes::default();
        let mut names = line.hosts.strip_prefix('^').unwrap_or(line.hosts);
        if let Some((user, rest)) = names.split_once('@') {
            (attributes.user, names) = (Some(user), rest);
        }
        if self.format == HostfileFormat::Hydra {
            (names, attributes.slots) = split_count(names)?;
        } else if let Some((address, "")) = split_address(names) {
            names = address;
        }
        line.keys.iter().try_for_each(|(key, value)| attributes.set(self.format, key, value))?;
        attributes.user.map(check_name).transpose()?;
        let layout = self.layout_of(&attributes)?;

        let names = hostlist::expand(names).map_err(|error| error.to_string())?;
        self.mentions += names.len();
        if names.is_empty() {
            return Err("no host is named".into());
        } else if self.mentions > MAX_NAMES {
            return Err(format!("the file has more than {MAX_NAMES} entries"));
        }
        for name in names {
            check_name(&name)?;
            match line.hosts.starts_with('^') {
                true => self.hosts.exclude(&name),
                false => self.add(name, &attributes, layout.as_ref())?,
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        name: String,
        attributes: &HostAttributes,
        layout: Option<&HostLayout>,
    ) -> Result<(), String> {
        let slots = attributes.slots.or(attributes.max_slots).unwrap_or(1);
        let (user, max_slots) = (attributes.user.map(str::to_owned), attributes.max_slots);
        let plain = Host::new(name, slots, self.layout.clone());
        let place = self.hosts.add(Host { user, port: attributes.port, max_slots, ..plain });
        if self.format == HostfileFormat::Hydra {
            self.hosts.add_turn(HostTurn { host: place, slots });
        }
        let host = self.hosts.get_mut(place);
        if let Some(layout) = layout {
            host.layout = layout.clone();
        }
        match host.max_slots {
            Some(limit) if limit < host.slots => Err(format!(
                "{} has {} slots, above its max_slots of {limit}",
                host.name, host.slots
            )),
            _ => Ok(()),
        }
    }

    /// The layout that a line describes, if it describes one.
    fn layout_of(&mut self, attributes: &HostAttributes<'a>) -> Result<Option<HostLayout>, String> {
        let key = (attributes.shape, attributes.cpu_set);
        if key != Default::default() && !self.layouts.contains_key(&key) {
            if self.layouts.len() == MAX_LAYOUTS {
                return Err(format!("the file describes more than {MAX_LAYOUTS} kinds of host"));
            }
            let whole = self.layout.reshaped(attributes.shape)?;
            let layout =
                attributes.cpu_set.map_or(Ok(whole.clone()), |set| restrict(&whole, set))?;
            self.layouts.insert(key, layout);
            if self.layouts.values().map(|it| it.cores().len()).sum::<usize>() > MAX_LAYOUT_CORES {
                return Err(format!(
                    "the file's kinds of host have more than {MAX_LAYOUT_CORES} cores in all"
                ));
            }
        }
        Ok(self.layouts.get(&key).cloned())
    }
}

/// The cores of `whole` whose logical numbers are in a list such as `0-3,8`.
fn restrict(whole: &HostLayout, cpu_set: &str) -> Result<HostLayout, String> {
    let fault = || {
        let (cores, set) = (whole.cores().len(), quote(cpu_set));
        format!("cpu_set: expected some of the host's {cores} cores, as in 0-3,8, not {set}")
    };
    if cpu_set.split(',').count() > MAX_CORES as usize {
        return Err(fault());
    }
    let place = |number: &str| {
        whole.cores().binary_search_by_key(&number.parse().ok()?, |core| core.index).ok()
    };
    let mut is_wanted = vec![false; whole.cores().len()];
    for item in cpu_set.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let places = place(first).zip(place(last)).filter(|(first, last)| first <= last);
        let (first, last) = places.ok_or_else(fault)?;
        is_wanted[first..=last].fill(true);
    }
    let wanted = whole.cores().iter().zip(is_wanted).filter(|(_, is_wanted)| *is_wanted);
    HostLayout::new(wanted.map(|(core, _)| core.clone())).ok_or_else(fault)
}
