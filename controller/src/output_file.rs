//! Files that a command is asked to write, such as pictures and logs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Refuses an output path that has no directory or would replace an input. Call it before the work.
pub fn check_output(output: &Path, inputs: &[&Path]) -> Result<()> {
    let check = || {
        let target = fs::canonicalize(output).or_else(|_| std::path::absolute(output))?;
        ensure!(!target.is_dir(), "it is a directory");
        ensure!(target.parent().is_some_and(Path::is_dir), "its directory does not exist");
        let is_input = |input: &&Path| fs::canonicalize(input).is_ok_and(|input| input == target);
        ensure!(!inputs.iter().any(is_input), "it is one of the inputs");
        Ok(())
    };
    check().with_context(|| format!("cannot write {}", output.display()))
}

pub fn write_output(output: &Path, text: &str) -> Result<()> {
    fs::write(output, text).with_context(|| format!("cannot write {}", output.display()))
}
