//! `lockstep config`: checks the configuration, and shows each value with its origin.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use lockstep_config::{
    ConfigChoice, ListedSetting, SiteCatalog, SiteSettings, ValueOrigin, VariantGroup,
};
use lockstep_text::table::{Cell, Column, Table};
use lockstep_text::terminal::{DIM, PLAIN, say};
use serde_json::{Value, json};

use super::json::JsonFlag;

pub const EXAMPLES: &str = "\
Every site and variant of every file is checked, whichever is shown. Files are read from
/etc/lockstep, ~/.config/lockstep, $LOCKSTEP_CONFIG and the command line; the later one wins.

Examples:
  lockstep config
  lockstep config --site heron --variant tuning=interactive resource_campus.json";

/// A longer key or value pushes only the rest of its own row to the right.
const MAX_COLUMN_WIDTH: usize = 64;

#[derive(clap::Args)]
#[command(mut_arg("json", |flag| flag.help("Print JSON, with every key")))]
pub struct Args {
    /// Also list the keys that have no value
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    json: JsonFlag,
    /// More files or directories to read, as with --config
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args, mut choice: ConfigChoice) -> Result<ExitCode> {
    choice.files.extend(args.paths);
    let catalog = SiteCatalog::load(&choice.files)?;
    let settings = catalog.resolve(&choice)?;
    for warning in catalog.warnings() {
        say(format_args!("warning: {warning}"));
    }
    args.json.print(&to_json(&catalog, &settings), || to_text(&catalog, &settings, args.all))?;
    Ok(ExitCode::SUCCESS)
}

/// The names that could be chosen, for `site` and for each group of variants.
fn alternatives(
    catalog: &SiteCatalog,
    settings: &SiteSettings,
) -> BTreeMap<&'static str, Vec<String>> {
    let site = settings.site();
    let groups = VariantGroup::ALL.map(|group| (group.name(), catalog.variants(site, group)));
    groups.into_iter().chain([("site", catalog.sites().map(String::from).collect())]).collect()
}

fn to_json(catalog: &SiteCatalog, settings: &SiteSettings) -> Value {
    let entry = |ListedSetting { value, origin, .. }: &ListedSetting| json!({"value": value, "origin": origin.to_string()});
    json!({
        "schema": 1,
        "files": catalog.documents().map(|document| &document.name).collect::<Vec<_>>(),
        "alternatives": alternatives(catalog, settings),
        "settings": settings.listing().iter().map(|it| (&it.key, entry(it))).collect::<BTreeMap<_, _>>(),
        "warnings": catalog.warnings(),
    })
}

fn to_text(catalog: &SiteCatalog, settings: &SiteSettings, all: bool) -> String {
    let alternatives = alternatives(catalog, settings);
    let row = |setting: &ListedSetting| {
        let mut value = match &setting.value {
            Value::Null => "-".into(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let names = alternatives.get(&*setting.key).into_iter().flatten();
        let others: Vec<&str> = names.filter(|&name| *name != value).map(String::as_str).collect();
        if !others.is_empty() {
            value += &format!(" (or {})", others.join(", "));
        }
        let style = if setting.origin == ValueOrigin::BuiltIn { DIM } else { PLAIN };
        [setting.key.clone(), value, setting.origin.to_string()].map(|it| Cell::styled(style, it))
    };
    let (mut rows, mut section) = (Vec::new(), None);
    for setting in settings.listing().iter().filter(|it| all || !it.value.is_null()) {
        let own = setting.key.split_once('.').map(|(section, _)| section.to_owned());
        if own != section {
            rows.push(Default::default());
            section = own;
        }
        rows.push(row(setting));
    }
    Table::new([Column::left("").max_width(MAX_COLUMN_WIDTH); 3], rows).to_string()
}
