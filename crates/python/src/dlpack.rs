//! Arrays as DLPack capsules, which torch and JAX take without a copy.
//!
//! A tensor owns its lease directly, and no Python object. So its deleter needs no GIL, and the slot
//! returns at once on whichever thread a framework frees it. The structs follow `dlpack.h`, in the
//! unversioned form that every release of both frameworks reads.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use ringfeed::{Batch, DType};

/// A consumer renames the capsule when it takes over the tensor.
const UNUSED: &CStr = c"dltensor";
const CPU: i32 = 1;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A `DLManagedTensor`, followed by what its pointers point into.
#[repr(C)]
struct Managed {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    axes: Vec<i64>,
    lease: Option<Arc<Batch>>,
    copy: Vec<Block>,
}

/// JAX copies whatever is less aligned than this.
#[repr(C, align(64))]
struct Block([u8; 64]);

fn type_code(dtype: DType) -> u8 {
    use DType::*;
    match dtype {
        I8 | I16 | I32 | I64 => 0,
        U8 | U16 | U32 | U64 => 1,
        F16 | F32 | F64 => 2,
        BF16 => 4,
        Bool => 6,
        // An opaque handle, which consumers refuse.
        _ => 3,
    }
}

/// A view of `data` that keeps `lease` alive, or with no lease a copy of it.
///
/// # Safety
/// `data` must be a contiguous array of this dtype and shape, and lie in `lease` if there is one.
pub unsafe fn capsule<'py>(
    py: Python<'py>,
    mut data: *mut u8,
    dtype: DType,
    shape: &[usize],
    lease: Option<&Arc<Batch>>,
) -> PyResult<Bound<'py, PyAny>> {
    let mut axes = vec![0; 2 * shape.len()];
    let mut stride = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        (axes[axis], axes[shape.len() + axis]) = (extent as i64, stride);
        stride = stride.saturating_mul(extent.max(1) as i64);
    }
    let mut copy = Vec::<Block>::new();
    if lease.is_none() {
        let len = if shape.contains(&0) { 0 } else { stride as usize * dtype.size() };
        copy.reserve_exact(len.div_ceil(size_of::<Block>()).max(1));
        let own = copy.as_mut_ptr().cast::<u8>();
        // SAFETY: the array has `len` bytes, and so has the new allocation. The vector stays empty:
        // it only owns the memory.
        unsafe { own.copy_from_nonoverlapping(data, len) };
        data = own;
    }
    let tensor = Tensor {
        data,
        device_type: CPU,
        device_id: 0,
        ndim: shape.len() as i32,
        code: type_code(dtype),
        bits: 8 * dtype.size() as u8,
        lanes: 1,
        shape: axes.as_ptr(),
        strides: axes[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    let lease = lease.cloned();
    let managed = Managed { tensor, context: null_mut(), deleter: delete, axes, lease, copy };
    let managed = Box::into_raw(Box::new(managed));
    // SAFETY: the name is static. The capsule owns the box, unless it could not be made.
    unsafe {
        let made = ffi::PyCapsule_New(managed.cast(), UNUSED.as_ptr(), Some(delete_unused));
        Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| delete(managed))
    }
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: `capsule` made the box, and its one owner calls this once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the dying capsule, which owns its box while it has its first name.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}
