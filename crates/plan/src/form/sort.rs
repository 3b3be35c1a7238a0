//! A stable sort of small keys that leaves what they belong to in place.

/// The indices of `keys`, from the least key to the greatest. Equal keys keep their order.
pub fn ascending(keys: &[u64]) -> Vec<u32> {
    let largest = keys.iter().copied().max().unwrap_or(0);
    // Counting is several times faster than comparing, until the counts far outnumber the keys.
    if largest >= 16 * keys.len() as u64 {
        let mut order: Vec<u32> = (0..keys.len() as u32).collect();
        order.sort_by_key(|&index| keys[index as usize]);
        return order;
    }
    let mut next = vec![0u32; largest as usize + 1];
    for &key in keys {
        next[key as usize] += 1;
    }
    let mut start = 0;
    for count in &mut next {
        start += std::mem::replace(count, start);
    }
    let mut order = vec![0; keys.len()];
    for (index, &key) in keys.iter().enumerate() {
        order[next[key as usize] as usize] = index as u32;
        next[key as usize] += 1;
    }
    order
}
