//! Tests of the manual: its commands run, its reference pages are complete, and its links resolve.
//! `tests/README.md` lists the HTML comments by which a page controls these tests.

mod page;
mod shell;
mod usage;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Products, Rig, Suite};
use page::{ManualPage, PageSection, repository};
use usage::{Help, ensure_none};

pub fn register(suite: &mut Suite) {
    match ManualPage::all() {
        Ok(pages) => {
            for page in pages.into_iter().filter(|page| page.runnable().next().is_some()) {
                let name = page.path.trim_end_matches(".md").replace('/', "_").to_lowercase();
                suite.test(format!("{name}_runs"), move |rig| shell::run(rig, &page));
            }
        }
        Err(error) => suite.test("pages_can_be_read", |_| Err(error)),
    }
    suite.test("every_command_line_parses", usage::every_command_line_parses);
    suite.test("every_help_has_an_example", usage::every_help_has_an_example);
    suite.test("every_flag_is_in_the_reference", every_flag_is_in_the_reference);
    suite.test("every_flag_is_in_the_man_pages", every_flag_is_in_the_man_pages);
    suite.test("every_variable_is_in_the_reference", |_| every_variable_is_in_the_reference());
    suite.test("every_series_is_in_the_reference", |_| every_series_is_in_the_reference());
    suite.test("every_link_resolves", |_| every_link_resolves());
}

/// Each flag must be described in its command's section, in a section linked from there, or among
/// the common flags.
fn every_flag_is_in_the_reference(rig: &Rig) -> Result<()> {
    let (page, helps) = (ManualPage::read("docs/commands.md")?, Help::all(rig)?);
    let mut faults = Vec::new();
    for help in &helps {
        let is_own = |section: &&PageSection| {
            let words: Vec<_> = section.heading.split([' ', ',']).collect();
            help.command.iter().all(|word| words.contains(&word.as_str()))
        };
        let own = page.sections.iter().find(is_own).with_context(|| format!("no {help}"))?;
        let linked = own.links().filter_map(|link| link.strip_prefix('#'));
        let anchors: Vec<_> = linked.chain(["common-flags"]).collect();
        let others = page.sections.iter().filter(|it| anchors.contains(&it.anchor().as_str()));
        let named: Vec<_> = others.chain([own]).flat_map(PageSection::spans).collect();
        let named = words(&named.join(" "));
        let missing = help.flags().filter(|&flag| !named.contains(flag));
        faults.extend(missing.map(|flag| format!("{flag} of {help} is not described")));
    }
    let real: BTreeSet<_> = helps.iter().flat_map(|help| words(&help.text)).collect();
    let named = page.sections.iter().flat_map(PageSection::spans).flat_map(|span| words(&span));
    let unreal = named.filter(|word| word.starts_with("--") && !real.contains(word));
    faults.extend(unreal.map(|flag| format!("{flag} is described, and no command has it")));
    ensure_none(&faults)
}

fn every_flag_is_in_the_man_pages(rig: &Rig) -> Result<()> {
    let products = Products::built()?;
    rig.run(&products.lockstep("--write-manuals").arg("share"))?.succeeded()?;
    rig.run(&products.node_agent().args(["--write-manuals", "share"]))?.succeeded()?;
    let mut faults = Vec::new();
    for help in Help::all(rig)? {
        let page = rig.read(&format!("share/man/man1/{}.1", help.command.join("-")))?;
        let is_listed =
            |flag: &&str| page.contains(&format!(r"\fB{}\fR", flag.replace('-', r"\-")));
        let missing = help.flags().filter(|flag| !is_listed(flag));
        faults.extend(missing.map(|flag| format!("the page of {help} lacks {flag}")));
    }
    ensure_none(&faults)
}

fn every_variable_is_in_the_reference() -> Result<()> {
    let mut used = BTreeSet::new();
    for file in sources(&["agent", "controller", "ebpf", "shim-fallback"])? {
        if file.strip_prefix(repository())?.iter().any(|part| part == "src") {
            used.extend(quoted(&fs::read_to_string(file)?, "LOCKSTEP_"));
        }
    }
    ensure_same(&used, "docs/commands.md", "LOCKSTEP_")
}

fn every_series_is_in_the_reference() -> Result<()> {
    let mut exported = BTreeSet::new();
    for file in ["agent/src/metrics/catalog.rs", "controller/src/server/metrics.rs"] {
        exported.extend(quoted(&fs::read_to_string(repository().join(file))?, "lockstep_"));
    }
    ensure_same(&exported, "docs/metrics.md", "lockstep_")
}

/// Checks that a page has exactly these names, of all that begin with `prefix`.
fn ensure_same(names: &BTreeSet<String>, page: &str, prefix: &str) -> Result<()> {
    let spans: Vec<_> =
        ManualPage::read(page)?.sections.iter().flat_map(PageSection::spans).collect();
    let mut described = words(&spans.join(" "));
    described.retain(|word| word.starts_with(prefix));
    let odd: Vec<_> = names.symmetric_difference(&described).collect();
    ensure!(!names.is_empty() && odd.is_empty(), "only the code or only {page} has {odd:?}");
    Ok(())
}

/// Also checks that the README links to every page, and that every page named in the source exists.
fn every_link_resolves() -> Result<()> {
    let (pages, mut faults) = (ManualPage::all()?, Vec::new());
    for page in &pages {
        let file = repository().join(&page.path);
        for link in page.links().filter(|link| !link.contains("://")) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { file.clone() } else { file.with_file_name(path) };
            let has_anchor = || {
                let page = ManualPage::read(&target.to_string_lossy());
                page.is_ok_and(|page| page.sections.iter().any(|it| it.anchor() == anchor))
            };
            if !target.exists() || !anchor.is_empty() && !has_anchor() {
                faults.push(format!("{}: {link} leads nowhere", page.path));
            }
        }
    }
    let readme = ManualPage::read("README.md")?;
    for page in pages.iter().filter(|page| page.path.starts_with("docs/")) {
        if !readme.links().any(|link| link == page.path) {
            faults.push(format!("README.md has no link to {}", page.path));
        }
    }
    for file in sources(&["agent", "controller", "ebpf", "shim-fallback", "tests", "xtask"])? {
        let text = fs::read_to_string(&file)?;
        let names = text.split("docs/").skip(1).filter_map(|rest| rest.split_once(".md"));
        for (name, _) in names.filter(|(name, _)| name.chars().all(char::is_alphabetic)) {
            if !repository().join("docs").join(name).with_extension("md").exists() {
                faults.push(format!("{} names the missing page {name}", file.display()));
            }
        }
    }
    ensure_none(&faults)
}

fn words(text: &str) -> BTreeSet<String> {
    text.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c)).map(String::from).collect()
}

/// The string literals of Rust source that are one name with this prefix.
fn quoted(source: &str, prefix: &str) -> Vec<String> {
    let is_name = |text: &&str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let pieces = source.split('"').filter(|it| it.len() > prefix.len() && it.starts_with(prefix));
    pieces.filter(is_name).map(String::from).collect()
}

/// The code, units and rules below these directories of the repository.
fn sources(directories: &[&str]) -> Result<Vec<PathBuf>> {
    let is_source = |path: &Path| {
        let extension = path.extension().unwrap_or_default();
        ["rs", "service", "sh", "yml"].iter().any(|known| extension == *known)
    };
    let mut pending: Vec<_> = directories.iter().map(|name| repository().join(name)).collect();
    let mut files = Vec::new();
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory)? {
            match entry?.path() {
                path if path.is_dir() && !path.ends_with("target") => pending.push(path),
                path if is_source(&path) => files.push(path),
                _ => {}
            }
        }
    }
    Ok(files)
}
