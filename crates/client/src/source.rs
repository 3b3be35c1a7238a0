//! Sources of the user's own.

use crate::Error;
use crate::sponsor::Invitation;

pub(crate) fn hire(_: Invitation) -> Result<Box<dyn std::fmt::Debug + Send + Sync>, Error> {
    Err(Error::Spec("source.kind: \"command\" is not supported".into()))
}
