//! Documents in, settings or errors out.

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use clap::Parser;
use lockstep_config::keys::{MandatoryArg, ProbeName};
use lockstep_config::values::WholeNumber;
use lockstep_config::{
    ConfigChoice, ConfigDocument, ConfigError, ListedSetting, Lrms, SiteCatalog, SiteSettings,
    ValueOrigin, VariantGroup,
};

fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples")
}

fn document(name: &str, text: &str) -> ConfigDocument {
    ConfigDocument { name: name.into(), bytes: text.into() }
}

fn sample_catalog() -> SiteCatalog {
    let read = |name| document(name, &fs::read_to_string(samples().join(name)).unwrap());
    SiteCatalog::shipped().with(vec![read("agent.json"), read("resource_lab.json")]).unwrap()
}

fn resolve(
    catalog: &SiteCatalog,
    site: &str,
    variants: &[&str],
) -> Result<SiteSettings, ConfigError> {
    let variants = variants.iter().map(|variant| variant.parse().unwrap());
    catalog.resolve(&variants.fold(ConfigChoice::default().site(site), ConfigChoice::variant))
}

fn listed(settings: &SiteSettings, key: &str) -> ListedSetting {
    settings.listing().into_iter().find(|setting| setting.key == key).unwrap()
}

#[test]
fn groups_are_chosen_one_by_one() {
    let catalog = sample_catalog();
    let settings = resolve(&catalog, "otter", &["config=mpich"]).unwrap();
    assert_eq!(settings.config.probe, ProbeName::Pmpi);
    assert_eq!(settings.tuning.timeslice_ms.get(), 2000);
    assert_eq!(listed(&settings, "access.job_manager_endpoint").value, "slurm://localhost/");
    assert_eq!(settings.resource.description.as_deref(), Some("Rack #4"));
    assert_eq!(settings.resource.lrms, Some(Lrms::Slurm));
    assert_eq!(listed(&settings, "resource.lrms").value, "slurm");
    assert_eq!(settings.bootstrap_commands(), ["module purge", "module load mpich"]);
    assert_eq!(settings.shared_nodes(), [(0, false), (1, true)].into());
    assert_eq!(listed(&settings, "config.probe").origin.to_string(), "agent.json:10");

    let plain = resolve(&catalog, "otter", &[]).unwrap();
    assert_eq!(plain.bootstrap_commands(), ["module purge"]);
    assert_eq!(listed(&plain, "config.budget").origin, ValueOrigin::BuiltIn);
    assert_eq!(catalog.warnings(), [""; 0]);
}

#[test]
fn the_samples_and_the_manual_have_every_key() {
    let settings = resolve(&sample_catalog(), "otter", &["config=mpich", "tuning=fine"]).unwrap();
    let manual = include_str!("../../../docs/configuration.md");
    for setting in settings.listing() {
        assert_ne!(setting.origin, ValueOrigin::BuiltIn, "{}", setting.key);
        let name = setting.key.rsplit('.').next().unwrap();
        assert!(manual.contains(&format!("{name}`")), "{}", setting.key);
    }
}

#[test]
fn frozen_documents_give_the_same_values_but_no_service() {
    let chosen = resolve(&sample_catalog(), "otter", &["config=mpich", "tuning=fine"]).unwrap();
    let catalog = SiteCatalog::shipped().with(chosen.frozen().to_vec()).unwrap();
    let thawed = catalog.resolve(&ConfigChoice::default()).unwrap();
    assert_eq!(chosen.listing().len(), thawed.listing().len());
    for before in chosen.listing() {
        let after = listed(&thawed, &before.key);
        match before.key.starts_with("service.") {
            true => assert_eq!(after.origin, ValueOrigin::BuiltIn),
            false => assert_eq!(before.value, after.value, "{}", before.key),
        }
    }
}

#[test]
fn a_later_layer_replaces_a_variant_whole() {
    let later = document("agent.json", r#"{"config": {"mpich": {"budget": "off"}}}"#);
    let catalog = sample_catalog().with(vec![later]).unwrap();
    let settings = resolve(&catalog, "slurm", &["config=mpich"]).unwrap();
    assert_eq!(&*settings.config.budget, "off");
    assert_eq!(settings.config.probe, ProbeName::Auto);
    assert_eq!(
        resolve(&catalog, "slurm", &[]).unwrap().variant(VariantGroup::Config),
        Some("openmpi")
    );
}

#[test]
fn a_fault_is_named_with_its_line_and_the_valid_names() {
    let agent = [
        ("{\n\"confg\": {}}", "2: unknown key \"confg\"; valid: config, tuning, layout"),
        (
            "{\"tuning\": {\"a\": {\n\"slice\": 1}}}",
            "2: tuning.a: unknown key \"slice\"; valid: timeslice_ms,",
        ),
        ("{\"tuning\": {\"a\": {},\n\"a\": {}}}", "2: duplicate key \"a\", first on line 1"),
        (
            "{\"layout\": {\n\"default\": \"x\"}}",
            "2: \"default\" names an unknown variant \"x\"; valid: dedicated, flat",
        ),
        (r#"{"tuning": {"a": {"timeslice_ms": 0}}}"#, "whole number from 1 to 1000000000, not 0"),
        (r#"{"config": {"a": {"probe": "x"}}}"#, "one of auto, ebpf, pmpi, sample, not \"x\""),
        (r#"{"config": {"a": {"probe": {}}}}"#, "not an object"),
        (r#"{"config": {"a": {"spawner": "POPEN"}}}"#, "spawner has no counterpart"),
        (r#"{"config": {"a,b": {}}}"#, "\"a,b\" is not a valid name"),
        (r#"{"layout": {"a": {"agent_0": {"target": "node"}}}}"#, "expected \"local\""),
        (r#"{"layout": {"a": {"agent_0": {"agent_1": {}}}}}"#, "unknown key \"agent_1\""),
        ("{\"config\": {},\n}", "2: trailing comma"),
        (r#"{"new": 1, "schema": 2}"#, "schema: expected 1, not 2"),
        ("[]", "1: expected an object"),
        (r#"{"tuning": []}"#, "tuning: expected an object, not []"),
        (r#"{"tuning": {"a": [5]}}"#, "tuning.a: expected an object, not [5]"),
        (r#"{"tuning": {"a": {"task_timeout_s": null}}}"#, "1000000000, not null"),
        (r#"{"layout": {"a": {"agent_1": {"shared": 1}}}}"#, "expected true or false, not 1"),
        (r#"{"layout": {"a": {"agent_1": {"components": {}}}}}"#, "components has no counterpart"),
    ];
    let resource = [
        (r#"{"default": "x"}"#, "unknown site \"x\"; valid: localhost, slurm"),
        (r#"{"a": {"access": {"schemas": {"b": {}}}}}"#, "needs a \"default\""),
        (r#"{"a": {"access": {"schemas": {"default": "c", "b": {}}}}}"#, "\"c\"; valid: b"),
        (r#"{"a": {"bootstrap": {"export_to_cu": ["A B"]}}}"#, "environment variable, not \"A B\""),
        (r#"{"a": {"bootstrap": {"valid_roots": "/x"}}}"#, "a list of strings"),
        (r#"{"a": {"bootstrap": {"pre_bootstrap_0": ["\u0000"]}}}"#, "expected no NUL"),
        (r#"{"a": {"bootstrap": {"options": {"default": {}}}}}"#, "there is no default here"),
        (r#"{"a": {"service": {"state_dir": "${A"}}}"#, "expected $NAME"),
        (
            r#"{"a": {"resource": {"lrms": "pbs"},
               "access": {"schemas": {"default": "b", "b": {"job_manager_endpoint": "slurm:///"}}}}}"#,
            "2: the endpoint is for slurm, but lrms is pbs",
        ),
    ];
    for (name, cases) in [("agent.json", &agent[..]), ("resource_x.json", &resource[..])] {
        for (text, expected) in cases {
            let error =
                SiteCatalog::shipped().with(vec![document(name, text)]).unwrap_err().to_string();
            assert!(error.starts_with(name) && error.contains(expected), "{text}\n{error}");
        }
    }
}

#[test]
fn one_layer_cannot_define_a_site_twice() {
    let layer = ["resource_a.json", "resource_b.json"].map(|name| document(name, r#"{"x": {}}"#));
    let error = SiteCatalog::shipped().with(layer.into()).unwrap_err();
    assert_eq!(error.to_string(), "resource_b.json:1: \"x\" is also set at resource_a.json:1");
}

#[test]
fn an_unknown_choice_lists_the_known_ones() {
    let catalog = sample_catalog();
    let error = |site, variants| resolve(&catalog, site, variants).unwrap_err().to_string();
    assert_eq!(error("x", &[]), "--site: unknown site \"x\"; valid: localhost, otter, slurm");
    assert_eq!(
        error("otter", &["access=default"]),
        "--variant: unknown access variant \"default\"; valid: laptop, login"
    );
}

#[test]
fn no_cut_or_damaged_document_panics() {
    let whole = fs::read(samples().join("resource_lab.json")).unwrap();
    let shipped = SiteCatalog::shipped();
    let load = |bytes| shipped.clone().with(vec![ConfigDocument { name: "x".into(), bytes }]);
    for at in (whole.iter().position(|&byte| byte == b'{').unwrap() + 1..whole.len() - 2).step_by(3)
    {
        assert!(load(whole[..at].to_vec()).is_err(), "cut at {at}");
        if let Ok(catalog) = load([&whole[..at], &whole[at + 1..]].concat()) {
            catalog.resolve(&ConfigChoice::default()).unwrap();
        }
    }
}

#[test]
fn a_huge_file_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 40).unwrap();
    assert!(SiteCatalog::load(&[file.path().into()]).unwrap_err().cause.contains("1 MiB"));
}

#[test]
fn a_pipe_says_the_same_each_time_it_is_loaded() {
    let (pipe, mut writer) = std::io::pipe().unwrap();
    writer.write_all(br#"{"piped": {}}"#).unwrap();
    drop(writer);
    let files = [format!("/dev/fd/{}", pipe.as_raw_fd()).into()];
    for _ in 0..2 {
        assert!(SiteCatalog::load(&files).unwrap().sites().any(|site| site == "piped"));
    }
}

#[derive(Debug, PartialEq, Parser)]
enum Tool {
    Corun {
        #[arg(long, default_value = "adaptive")]
        policy: String,
        #[arg(long)]
        slice: String,
        #[arg(long)]
        metrics: Option<String>,
        #[arg(trailing_var_arg = true)]
        rest: Vec<String>,
    },
}

#[test]
fn settings_are_defaults_which_flags_beat() {
    let line =
        "tool --site otter corun --variant tuning=fine --policy none --config . app --site x";
    let words =
        line.split(' ').map(|word| if word == "." { samples().into() } else { word.into() });
    let (parsed, _) = lockstep_config::parse_from::<Tool>(words.collect()).unwrap();
    let rest = ["app", "--site", "x"].map(String::from).into();
    assert_eq!(
        parsed,
        Tool::Corun { policy: "none".into(), slice: "20ms".into(), metrics: None, rest }
    );
}

/// Invented sites, with the kinds of keys and values that RADICAL-Pilot's own files have.
const FLAT: &str = r#"{
  "tern": {
    "description": "A cluster", "notes": "Ask first", "resource_manager": "SLURM",
    "default_schema": "local",
    "schemas": {
      "local": { "job_manager_endpoint": "slurm://tern.example", "filesystem_endpoint": "file://tern.example" },
      "ssh": { "job_manager_endpoint": "slurm+ssh://tern.example/", "filesystem_endpoint": "sftp://tern.example/" },
      "grid": { "job_manager_endpoint": "slurm+gsissh://tern.example:2222/" },
      "batch": "interactive",
      "interactive": { "job_manager_endpoint": "fork://localhost/" }
    },
    "default_queue": "day", "mandatory_args": ["project"], "cores_per_node": 128, "gpus_per_node": 0,
    "default_remote_workdir": "/scratch/$USER", "virtenv_mode": "create", "task_pre_exec": [],
    "pre_bootstrap_0": ["module purge"], "pre_bootstrap_1": ["module load mpich"]
  },
  "skua": { "resource_manager": "LSF" },
  "auk": { "resource_manager": "PBSPRO", "default_remote_workdir": "/work/%(pd.project)s" }
}"#;

#[test]
fn the_layout_that_radical_pilot_ships_is_read() {
    let catalog = SiteCatalog::shipped().with(vec![document("resource_x.json", FLAT)]).unwrap();
    let tern = resolve(&catalog, "tern", &[]).unwrap();
    assert_eq!(tern.resource.lrms, Some(Lrms::Slurm));
    assert_eq!(tern.resource.cores_per_node.map(WholeNumber::get), Some(128));
    assert_eq!(listed(&tern, "access.job_manager_endpoint").value, "slurm://localhost/");
    assert_eq!(tern.access.mandatory_args, [MandatoryArg::Project]);
    assert_eq!(tern.bootstrap.default_sandbox_base.as_deref(), Some("/scratch/$USER"));
    assert_eq!(tern.bootstrap_commands(), ["module purge", "module load mpich"]);
    let queue = listed(&tern, "access.default_queue");
    assert_eq!(format!("{} {}", queue.value, queue.origin), r#""day" resource_x.json:12"#);
    let remote = resolve(&catalog, "tern", &["access=ssh"]).unwrap();
    assert_eq!(listed(&remote, "access.job_manager_endpoint").value, "slurm+ssh://tern.example/");
    assert_eq!(
        resolve(&catalog, "auk", &[]).unwrap().bootstrap.default_sandbox_base.as_deref(),
        None
    );

    let lsf = r#"resource_x.json:16: the site skua cannot be used: its manager is "LSF", not FORK, SLURM, PBSPRO or TORQUE"#;
    assert_eq!(resolve(&catalog, "skua", &[]).unwrap_err().to_string(), lsf);
    let expected = [
        "resource_x.json:17: these keys of auk have no effect here: default_remote_workdir",
        lsf,
        "resource_x.json:2: these keys of tern have no effect here: notes, virtenv_mode, schemas.grid",
    ];
    assert_eq!(catalog.warnings(), expected);
}

#[test]
fn its_sites_have_its_names_too_and_only_those_where_two_files_share_one() {
    let other = r#"{"tern": {"resource_manager": "FORK", "cores_per_node": 4}}"#;
    let files = vec![document("a/resource_x.json", FLAT), document("a/resource_y.json", other)];
    let catalog = SiteCatalog::shipped().with(files).unwrap();
    let cores = |site| {
        resolve(&catalog, site, &[]).map(|it| it.resource.cores_per_node.map(WholeNumber::get))
    };
    assert_eq!(["x.tern", "y.tern"].map(|site| cores(site).unwrap()), [Some(128), Some(4)]);
    assert!(cores("tern").unwrap_err().to_string().contains("x.tern"));
    assert!(cores("auk").is_ok() && cores("x.auk").is_ok());
}

#[test]
fn a_mistake_in_that_layout_has_its_line() {
    for (right, wrong, start) in [
        (
            "default_queue",
            "default_qeue",
            r#"resource_x.json:12: tern: unknown key "default_qeue""#,
        ),
        ("128", "-1", "resource_x.json:12: tern.resource.cores_per_node: expected a whole number"),
        (r#": "local""#, r#": "near""#, r#"resource_x.json:4: "default" names an unknown variant"#),
    ] {
        let changed = document("resource_x.json", &FLAT.replace(right, wrong));
        let error = SiteCatalog::shipped().with(vec![changed]).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}
