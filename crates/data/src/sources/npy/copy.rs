//! Copying scattered rows into a batch.

/// Lays `rows`, which have one length, end to end in `out`.
pub fn gather(rows: &[&[u8]], out: &mut [u8]) {
    for (row, out) in rows.iter().zip(out.chunks_exact_mut(rows[0].len())) {
        out.copy_from_slice(row);
    }
}
