//! `lockstep config`: checks the configuration, and shows each value with its origin.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anstyle::Style;
use anyhow::Result;
use lockstep_config::{
    ConfigChoice, ListedSetting, SiteCatalog, SiteSettings, ValueOrigin, VariantGroup,
};
use lockstep_text::printable;
use serde_json::{Value, json};

use crate::terminal::{print, say};

pub const EXAMPLES: &str = "\
Every site and variant of every file is checked, whichever is shown. Files are read from
/etc/lockstep, ~/.config/lockstep, $LOCKSTEP_CONFIG and the command line; the later one wins.

Examples:
  lockstep config
  lockstep config --site heron --variant tuning=interactive resource_campus.json";

/// A longer key or value pushes only the rest of its own row to the right.
const WIDEST_COLUMN: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Also list the keys that have no value
    #[arg(long)]
    all: bool,
    /// Print JSON, with every key
    #[arg(long)]
    json: bool,
    /// More files or directories to read, as with --config
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args, mut choice: ConfigChoice) -> Result<ExitCode> {
    choice.files.extend(args.paths);
    let catalog = SiteCatalog::load(&choice.files)?;
    let settings = catalog.resolve(&choice)?;
    catalog.warnings().iter().for_each(|warning| say(format_args!("warning: {warning}")));
    print(&match args.json {
        true => format!("{}\n", to_json(&catalog, &settings)),
        false => to_text(&catalog, &settings, args.all),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// For `site` and each group, all that could be chosen.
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
        (printable(&setting.key), printable(&value), setting.origin.clone())
    };
    let rows: Vec<_> =
        settings.listing().iter().filter(|it| all || !it.value.is_null()).map(row).collect();
    let width = |cell: &String| Some(cell.chars().count()).filter(|&it| it <= WIDEST_COLUMN);
    let keys = rows.iter().filter_map(|(key, ..)| width(key)).max().unwrap_or_default();
    let values = rows.iter().filter_map(|(_, value, _)| width(value)).max().unwrap_or_default();

    let (mut text, mut section) = (String::new(), None);
    for (key, value, origin) in &rows {
        let own = key.split_once('.').map(|(section, _)| section);
        if std::mem::replace(&mut section, own) != own {
            text.push('\n');
        }
        let style =
            if *origin == ValueOrigin::BuiltIn { Style::new().dimmed() } else { Style::new() };
        let origin = printable(&origin.to_string());
        text += &format!("{style}{key:keys$}  {value:values$}  {origin}{style:#}\n");
    }
    text
}
