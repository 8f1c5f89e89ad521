//! Writes a `wrapper!` for each name under which a function of the table can be called.

mod arity;

use std::path::PathBuf;
use std::{env, fs, io};

use lockstep_abi::{CallKind, Function, shim};

fn main() -> io::Result<()> {
    let (mut wrappers, mut c_functions) = (Vec::new(), String::new());
    for function in Function::all() {
        let (name, request) = (function.to_string(), usize::from(function.signature().request));
        assert!(
            request == 0 || request + 1 == arity::in_c(function),
            "{name} returns its request last"
        );
        c_functions += &format!("(c\"{name}\", {}),\n", wrappers.len());
        wrappers.push(wrapper(&name, wrappers.len(), function, "C", arity::in_c(function)));
        for (suffix, binding) in fortran_suffixes(function) {
            let name = format!("mpi_{}{suffix}", function.stem().to_lowercase());
            let arity = arity::in_fortran(function);
            wrappers.push(wrapper(&name, wrappers.len(), function, binding, arity));
        }
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(out.join("wrappers.rs"), wrappers.concat())?;
    let next = format!(
        "const WRAPPERS: usize = {};\npub static C_FUNCTIONS: &[(&CStr, usize)] = &[{c_functions}];",
        wrappers.len()
    );
    fs::write(out.join("next.rs"), next)?;

    // The soname makes a library that is both linked and preloaded load only once. `nodelete` keeps
    // the thread and fork handlers valid after a `dlclose`. `withdraw` needs the SysV hash table,
    // since the GNU one does not give the number of symbols.
    let name = shim::FILE_NAME;
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{name},-z,nodelete,--hash-style=both");
    println!("cargo::rerun-if-changed=build");
    Ok(())
}

/// The suffixes of a function's Fortran symbols, each with its binding. Names with no trailing
/// underscore are not wrapped: unrelated C libraries define their own `mpi_send`.
fn fortran_suffixes(function: Function) -> Vec<(&'static str, &'static str)> {
    let (plain, described): (&[_], &[_]) = if function.is_large() {
        // The standard's spelling, then that of MPICH 4.0.
        (&["_c_f08_", "_f08_large_"], &["_c_f08ts_", "_f08ts_large_"])
    } else if function.stem().starts_with("Win_allocate") {
        (&["_", "__", "_f08_", "_cptr_", "_cptr__"], &["_f08ts_"])
    } else {
        (&["_", "__", "_f08_"], &["_f08ts_"])
    };
    let plain = plain.iter().map(|&suffix| (suffix, "Fortran"));
    plain.chain(described.iter().map(|&suffix| (suffix, "FortranDescriptors"))).collect()
}

fn wrapper(name: &str, index: usize, function: Function, binding: &str, arity: usize) -> String {
    let hooks = match function.kind() {
        kind if kind.is_lifecycle() => "lifecycle",
        kind if binding == "C" && (function.is_common() || kind == CallKind::Poll) => "call",
        _ => "call::shared",
    };
    let arguments: Vec<_> = (0..arity).map(|position| format!("a{position}")).collect();
    format!(
        "wrapper!({name}({}), c\"{name}\", {index}, {hooks}, WrapperEntry::new({}, Binding::{binding}, {}));\n",
        arguments.join(", "),
        function.index(),
        arity::error_position(function),
    )
}
