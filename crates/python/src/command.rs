//! The `ringfeed` command, which here can run `python` ops.

use std::ffi::OsString;

use pyo3::prelude::*;
use ringfeed::internal::Invitation;
use ringfeed_cli::Workers;

/// A `_crew.Crew`.
#[derive(Debug)]
struct Crew(Option<Py<PyAny>>);

impl Drop for Crew {
    fn drop(&mut self) {
        // If this fails, the workers still end with the command.
        Python::attach(|py| drop(self.0.take().map(|crew| crew.call_method0(py, "close"))));
    }
}

fn hire(invitation: Invitation) -> Result<Workers, String> {
    let mut crew = Crew(None);
    let hired = Python::attach(|py| {
        let folder = invitation.recipe.base().as_os_str();
        py.import("ringfeed._command")?.call_method1("import_from", (folder,))?;
        crate::op::hire(py, &mut crew.0, &None, invitation)
    });
    hired.map_err(|error| format!("cannot start the python op's workers: {error}"))?;
    Ok(Box::new(crew))
}

/// Runs the command, and returns its exit code.
#[pyfunction]
pub fn main(py: Python<'_>, args: Vec<OsString>, program: Vec<OsString>) -> u8 {
    py.detach(|| ringfeed_cli::main_in_python(args, program, hire))
}
