//! A mapping for people and for programs.

use lockstep_model::Accuracy;
use lockstep_place::map::{MapProgram, RankMapping, TrafficCost, TrafficSaving, number_list};
use lockstep_text::figures;
use lockstep_text::table::{Column, Table};
use lockstep_text::terminal::fit;
use serde::Serialize;

use crate::launch::traffic::MeasuredTraffic;

#[derive(Serialize)]
struct Json<'a> {
    schema: u32,
    ranks: Vec<JsonRank<'a>>,
    traffic: Option<Effect>,
}

#[derive(Serialize)]
struct JsonRank<'a> {
    rank: usize,
    host: &'a str,
    cores: Option<Vec<u32>>,
    program: usize,
}

/// What mapping by traffic did, where that is known in bytes.
#[derive(Serialize)]
struct Effect {
    accuracy: Accuracy,
    before: TrafficCost,
    after: TrafficCost,
}

fn effect(mapping: &RankMapping, measured: Option<&MeasuredTraffic>) -> Option<Effect> {
    let TrafficSaving { before, after } = mapping.saving()?;
    Some(Effect { accuracy: measured?.accuracy?, before, after })
}

pub fn json(mapping: &RankMapping, measured: Option<&MeasuredTraffic>) -> impl Serialize {
    let ranks = mapping.ranks().iter().enumerate().map(|(number, rank)| JsonRank {
        rank: number,
        host: &mapping.host(rank).name,
        cores: mapping.cores(rank).map(|cores| cores.iter().map(|core| core.index).collect()),
        program: rank.program,
    });
    Json { schema: 1, ranks: ranks.collect(), traffic: effect(mapping, measured) }
}

/// A row for each rank if ranks differ in more than their host, and otherwise one for each host.
pub fn text(
    mapping: &RankMapping,
    programs: &[MapProgram],
    measured: Option<&MeasuredTraffic>,
) -> String {
    let is_bound = mapping.ranks().iter().any(|rank| mapping.cores(rank).is_some());
    let mut text = if is_bound || programs.len() > 1 {
        let rows = mapping.ranks().iter().enumerate().map(|(number, rank)| {
            let cores = mapping.cores(rank).unwrap_or_default();
            let mut sockets: Vec<u32> = cores.iter().map(|core| core.socket).collect();
            sockets.dedup();
            let cores = number_list(cores.iter().map(|core| core.index));
            let program = match programs[rank.program].name.as_str() {
                "" if programs.len() > 1 => (rank.program + 1).to_string(),
                name => fit(name, 40),
            };
            let host = mapping.host(rank).name.clone();
            [number.to_string(), host, number_list(sockets), cores, program]
        });
        table(["Rank", "Host", "Socket", "Cores", "Program"], rows.collect())
    } else {
        let rows = (mapping.by_host())
            .map(|(host, ranks)| [host.name.clone(), host.slots.to_string(), number_list(ranks)]);
        table(["Host", "Slots", "Ranks"], rows.collect())
    };
    text.extend(effect(mapping, measured).map(|effect| format!("\n{}", effect.table())));
    text
}

impl Effect {
    fn table(&self) -> String {
        let mark = match self.accuracy {
            Accuracy::Exact => "",
            Accuracy::Estimated => "about ",
            Accuracy::Incomplete => "at least ",
        };
        let cell = |bytes: u128| match u64::try_from(bytes) {
            Ok(bytes) => format!("{mark}{}", figures::bytes(bytes)),
            Err(_) => format!("over {}", figures::bytes(u64::MAX)),
        };
        let Self { before, after, .. } = self;
        let rows = [
            ("Between hosts", before.between_hosts, after.between_hosts),
            ("Times links crossed", before.byte_hops, after.byte_hops),
            ("Between sockets", before.between_sockets, after.between_sockets),
            ("Between NUMA nodes", before.between_numa_nodes, after.between_numa_nodes),
        ];
        let shown = (rows.into_iter().enumerate())
            .filter(|&(place, (_, before, after))| place == 0 || before > 0 || after > 0)
            .map(|(_, (name, before, after))| [name.into(), cell(before), cell(after)]);
        table(["Traffic", "By the rules", "By traffic"], shown.collect())
    }
}

/// Aligns the columns, and leaves out the empty ones.
fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    Table::new(header.map(|title| Column::left(title).hide_if_empty()), rows).to_string()
}
