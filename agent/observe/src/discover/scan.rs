//! Looks at one process: whether it is ours, and what of MPI it maps. Every call here can block.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use lockstep_abi::{Function, FunctionSet, MpiAbi, shim};

use crate::binary::mapping::{Mapping, is_mpi_plugin, mapped_file};
use crate::binary::{
    FileCache, Image, MpiGlobals, MpiLibrary, MpiSymbols, ProbePlan, open_regular,
    reachable_functions, return_sites,
};
use crate::discover::identity::{Environment, Identity, Incarnation, OPT_OUT_VARIABLE, lineage};
use crate::discover::mmap_events::FileId;
use crate::discover::ownership::{Origin, Ownership};

const ATTEMPTS: usize = 5;
/// The most files of one process that get probes where calls return to. Each stays open.
const MAX_CALLERS: usize = 32;

/// Why a process cannot be observed.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub cause: &'static str,
    pub reason: String,
}

impl Refusal {
    pub fn opted_out() -> Self {
        Self::new("opted_out", format!("it has {OPT_OUT_VARIABLE}=off"))
    }

    pub fn new(cause: &'static str, reason: impl ToString) -> Self {
        Self { cause, reason: reason.to_string() }
    }
}

/// An MPI library in a process.
pub(crate) struct Found {
    pub library: Arc<MpiLibrary>,
    pub file: File,
    pub mapping: Mapping,
    /// What turns an address in the file into one in the process.
    pub bias: u64,
    /// As addresses in the process.
    pub globals: MpiGlobals,
    /// The library's functions that the process can call.
    pub functions: FunctionSet,
    /// For those of them that can be probed.
    pub plans: Vec<Arc<ProbePlan>>,
    /// The code that outermost calls can come from.
    pub callers: Vec<Range<u64>>,
}

/// A process that is ours.
pub(crate) struct Subject {
    pub origin: Origin,
    pub identity: Identity,
    pub opts_out: bool,
}

impl Subject {
    pub fn of(pid: u32, ownership: &Ownership) -> Option<Self> {
        Self::with_lineage(&lineage(pid), ownership)
    }

    fn with_lineage(lineage: &[Incarnation], ownership: &Ownership) -> Option<Self> {
        let environment = Environment::of(lineage.first()?.pid);
        Some(Self {
            origin: ownership.origin(lineage, &environment)?,
            identity: Identity::of(lineage, &environment)?,
            opts_out: environment.opts_out(),
        })
    }
}

#[derive(Default)]
pub(crate) struct Survey {
    /// Those of the files that led to the survey which can be ignored from now on.
    pub unrelated: Vec<FileId>,
    /// Processes of which no descendant can be ours.
    pub strangers: Vec<u32>,
    pub result: Option<(Subject, Result<Found, Refusal>)>,
}

/// What calls for a survey.
#[derive(Default)]
pub(crate) struct Request {
    /// New mappings. If none of them matters, nothing else is looked at.
    pub mappings: Vec<(Range<u64>, FileId)>,
    /// Whether to look at everything in any case.
    pub is_whole: bool,
    /// Whether the process is known to be ours.
    pub is_ours: bool,
}

pub(crate) fn survey(
    pid: u32,
    request: &Request,
    catalog: &FileCache,
    ownership: &Ownership,
) -> Survey {
    // Ownership comes first: the files of a process that is not ours are not even opened.
    let lineage = lineage(pid);
    if !request.is_ours && ownership.origin(&lineage, &Environment::of(pid)).is_none() {
        return Survey { strangers: ownership.strangers(&lineage), ..Survey::default() };
    }
    let (mut survey, mut is_whole) = (Survey::default(), request.is_whole);
    for (addresses, file) in &request.mappings {
        let path = mapped_file(pid, addresses);
        if !catalog.look_up(&path).is_ok_and(|object| !object.affects_probes()) {
            is_whole = true;
        } else if fs::metadata(path).is_ok_and(|metadata| metadata.ino() == file[1]) {
            survey.unrelated.push(*file);
        }
    }
    survey.result = is_whole.then(|| survey_all(&lineage, catalog, ownership)).flatten();
    survey
}

fn survey_all(
    lineage: &[Incarnation],
    catalog: &FileCache,
    ownership: &Ownership,
) -> Option<(Subject, Result<Found, Refusal>)> {
    let (pid, mut result) = (lineage.first()?.pid, None);
    // The loader maps a whole file and then replaces parts of it, so a mapping can go as we look.
    for _ in 0..ATTEMPTS {
        let mappings = Mapping::all(pid).ok()?;
        // A process with the PMPI library reports by itself, to us or to whoever preloaded it.
        if mappings.iter().any(|mapping| mapping.name.starts_with(shim::FILE_NAME)) {
            return None;
        }
        let files = mappings
            .iter()
            .filter(|mapping| !mapping.name.is_empty() && !is_mpi_plugin(mapping.name.as_bytes()));
        let objects: Vec<_> =
            files.map(|mapping| (mapping, catalog.look_up(&mapping.path(pid)))).collect();
        // After the mappings, or an `exec` in between would give a rank its wrapper's environment.
        let subject = Subject::with_lineage(lineage, ownership)?;
        result = judge(pid, &subject, &objects).map(|verdict| (subject, verdict));
        if objects.iter().all(|(_, it)| it.is_ok()) && !matches!(result, Some((_, Err(_)))) {
            break;
        }
    }
    result
}

fn judge(
    pid: u32,
    subject: &Subject,
    objects: &[(&Mapping, io::Result<Arc<MpiSymbols>>)],
) -> Option<Result<Found, Refusal>> {
    let readable = || {
        objects.iter().filter_map(|(mapping, object)| Some((*mapping, &**object.as_ref().ok()?)))
    };
    let libraries =
        readable().filter_map(|(mapping, object)| Some((mapping, object.library.as_ref()?)));
    // Of a file's mappings the first is wanted: the others can be left over from loading it.
    let Some((mapping, library)) =
        libraries.rev().max_by_key(|(_, library)| library.functions().iter().count())
    else {
        return subject.identity.rank.and_then(|_| obstacle(objects)).map(Err);
    };
    if subject.opts_out {
        return Some(Err(Refusal::opted_out()));
    }
    // A file that is not found was unmapped while we looked, as Open MPI's trial plug-ins are.
    let is_complete = objects
        .iter()
        .filter_map(|(_, object)| object.as_ref().err())
        .all(|error| error.kind() == io::ErrorKind::NotFound);
    let reachable = if is_complete {
        reachable_functions(readable().map(|(_, object)| object))
    } else {
        Function::all().collect()
    };
    let functions = reachable & library.functions();
    let found = open_regular(&mapping.path(pid)).and_then(|file| {
        let mut plans = library.plan(&file, functions)?;
        let callers = || readable().filter(|(_, object)| object.is_caller());
        let handing_off =
            plans.iter().filter(|plan| plan.needs_return_sites).map(|plan| plan.function);
        let handing_off: FunctionSet = handing_off.collect();
        let wanted = callers().map(|(mapping, object)| (mapping, object.imports & handing_off));
        for (mapping, functions) in wanted.filter(|(_, it)| !it.is_empty()).take(MAX_CALLERS) {
            // Without them, the calls that need them are counted and marked as not timed.
            let _ = add_landings(&mut plans, functions, &mapping.path(pid));
        }
        let callers = callers().map(|(mapping, _)| mapping.addresses.clone()).collect();
        let bias = load_bias(&file, mapping)?;
        let backend = readable().find_map(|(mapping, it)| Some((mapping, it.backend.as_ref()?)));
        let globals = match backend.filter(|_| library.globals.abi == MpiAbi::Unknown) {
            Some((its, globals)) => globals.moved(load_bias(&open_regular(&its.path(pid))?, its)?),
            None => library.globals.moved(bias),
        };
        Ok(Found {
            library: Arc::clone(library),
            file,
            mapping: mapping.clone(),
            bias,
            globals,
            functions,
            plans,
            callers,
        })
    });
    Some(found.map_err(|error| {
        Refusal::new("unreadable", format!("cannot place probes in {}: {error}", mapping.name))
    }))
}

fn load_bias(file: &File, mapping: &Mapping) -> io::Result<u64> {
    let bias = Image::parse(file)?.load_bias(&mapping.addresses, mapping.offset);
    bias.ok_or(io::ErrorKind::InvalidData.into())
}

fn add_landings(
    plans: &mut [Arc<ProbePlan>],
    functions: FunctionSet,
    caller: &Path,
) -> io::Result<()> {
    let file = Arc::new(open_regular(caller)?);
    for (function, offset, site) in return_sites(&Image::parse(&file)?, functions)? {
        for plan in plans.iter_mut().filter(|plan| plan.function == function) {
            Arc::make_mut(plan).add_return_site((Arc::clone(&file), offset, site));
        }
    }
    Ok(())
}

/// What may hide an MPI library from us.
fn obstacle(objects: &[(&Mapping, io::Result<Arc<MpiSymbols>>)]) -> Option<Refusal> {
    objects.iter().find_map(|(Mapping { name, .. }, object)| match object {
        Ok(object) if object.has_stripped_mpi => Some(Refusal::new(
            "stripped",
            format!("{name} has MPI linked in and its symbols stripped; run it unstripped"),
        )),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Some(Refusal::new(
            "unreadable",
            format!("cannot read {name}: {error}; try the PMPI library"),
        )),
        _ => None,
    })
}
