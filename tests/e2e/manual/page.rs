//! A parser for the subset of Markdown that the manual uses.

use std::fs;
use std::mem::take;
use std::path::Path;

use anyhow::{Context, Result, bail};

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

pub struct ManualPage {
    pub path: String,
    pub sections: Vec<PageSection>,
    pub blocks: Vec<ShellBlock>,
}

/// A heading, and the text up to the next, without code blocks.
#[derive(Default)]
pub struct PageSection {
    pub heading: String,
    prose: String,
}

/// A block of shell commands, with the settings from the HTML comments before it.
#[derive(Default)]
pub struct ShellBlock {
    pub line: usize,
    pub commands: String,
    /// The output that a `console` block shows.
    pub shown: Option<String>,
    /// The reason why the block is not run, if it is not.
    pub not_run: Option<String>,
    /// Text that the block's output must eventually contain.
    pub prints: Option<String>,
    /// The environment that the block's page must run in.
    pub needs: Option<PageNeeds>,
}

#[derive(Clone, Copy)]
pub enum PageNeeds {
    Cluster,
    Slurm,
}

impl ManualPage {
    pub fn all() -> Result<Vec<Self>> {
        let mut paths = vec!["README.md".to_owned(), "tests/README.md".to_owned()];
        for entry in fs::read_dir(repository().join("docs"))? {
            paths.push(format!("docs/{}", entry?.file_name().display()));
        }
        paths.sort();
        paths.iter().filter(|path| path.ends_with(".md")).map(|path| Self::read(path)).collect()
    }

    pub fn read(path: &str) -> Result<Self> {
        let text = fs::read_to_string(repository().join(path)).context(path.to_owned())?;
        let (mut sections, mut blocks) = (Vec::new(), Vec::new());
        let (mut section, mut block) = (PageSection::default(), ShellBlock::default());
        let mut lines = text.lines().zip(1..);
        while let Some((line, number)) = lines.next() {
            if let Some(comment) = line.trim().strip_prefix("<!--") {
                block.note(comment).with_context(|| format!("{path}:{number}"))?;
            } else if let Some(language) = line.trim().strip_prefix("```") {
                let body = lines.by_ref().map(|it| it.0).take_while(|it| it.trim() != "```");
                let block = ShellBlock { line: number, ..take(&mut block) };
                blocks.extend(block.filled(language, body.map(|it| format!("{it}\n")).collect()));
            } else if line.starts_with('#') {
                sections.push(take(&mut section));
                section.heading = line.trim_start_matches(['#', ' ']).into();
            } else {
                section.prose += &format!("{line} ");
            }
        }
        sections.push(section);
        Ok(Self { path: path.into(), sections, blocks })
    }

    pub fn runnable(&self) -> impl Iterator<Item = &ShellBlock> {
        self.blocks.iter().filter(|block| block.not_run.is_none())
    }

    pub fn links(&self) -> impl Iterator<Item = &str> {
        self.sections.iter().flat_map(PageSection::links)
    }
}

impl PageSection {
    /// The heading's anchor, as GitHub makes it.
    pub fn anchor(&self) -> String {
        let heading = self.heading.to_lowercase().replace(' ', "-");
        heading.chars().filter(|&c| c.is_alphanumeric() || "-_".contains(c)).collect()
    }

    pub fn links(&self) -> impl Iterator<Item = &str> {
        self.prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0))
    }

    /// The section's inline code spans.
    pub fn spans(&self) -> impl Iterator<Item = String> {
        self.prose.split('`').skip(1).step_by(2).map(|span| span.replace(r"\|", "|"))
    }
}

impl ShellBlock {
    fn note(&mut self, comment: &str) -> Result<()> {
        match comment.trim_end_matches("-->").trim().split_once(": ") {
            Some(("not run", reason)) => self.not_run = Some(reason.into()),
            Some(("prints", text)) => self.prints = Some(text.into()),
            Some(("needs", "a cluster")) => self.needs = Some(PageNeeds::Cluster),
            Some(("needs", "Slurm")) => self.needs = Some(PageNeeds::Slurm),
            _ => bail!("tests/README.md lists no such comment"),
        }
        Ok(())
    }

    fn filled(self, language: &str, lines: Vec<String>) -> Option<Self> {
        match language {
            "sh" | "bash" | "shell" => Some(Self { commands: lines.concat(), ..self }),
            "console" => {
                let commands = lines.iter().filter_map(|it| it.strip_prefix("$ ")).collect();
                let shown = lines.into_iter().filter(|it| !it.starts_with("$ ")).collect();
                Some(Self { commands, shown: Some(shown), ..self })
            }
            _ => None,
        }
    }
}
