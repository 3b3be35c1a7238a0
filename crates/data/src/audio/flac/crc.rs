//! The two checksums of a frame. Over data that ends with its own checksum, each gives 0.

pub fn crc8(bytes: &[u8]) -> u8 {
    let step = |crc: u8, _| crc << 1 ^ if crc & 0x80 == 0 { 0 } else { 0x07 };
    bytes.iter().fold(0, |crc, byte| (0..8).fold(crc ^ byte, step))
}

const STRIDE: usize = 16;

/// `TABLES[n][byte]` is the checksum of `byte` followed by `n` zero bytes.
static TABLES: [[u16; 256]; STRIDE] = {
    let mut tables = [[0; 256]; STRIDE];
    let mut byte = 0;
    while byte < 256 {
        let (mut crc, mut bit) = ((byte as u16) << 8, 0);
        while bit < 8 * STRIDE {
            crc = crc << 1 ^ if crc & 0x8000 == 0 { 0 } else { 0x8005 };
            tables[bit / 8][byte] = crc;
            bit += 1;
        }
        byte += 1;
    }
    tables
};

pub fn crc16(bytes: &[u8]) -> u16 {
    let (chunks, rest) = bytes.as_chunks::<STRIDE>();
    let of = |at: usize, byte: u8| TABLES[STRIDE - 1 - at][usize::from(byte)];
    let crc = chunks.iter().fold(0u16, |crc, chunk| {
        let [high, low] = crc.to_be_bytes();
        let later = (2..STRIDE).fold(0, |sum, at| sum ^ of(at, chunk[at]));
        later ^ of(0, chunk[0] ^ high) ^ of(1, chunk[1] ^ low)
    });
    rest.iter().fold(crc, |crc, &byte| crc << 8 ^ of(STRIDE - 1, (crc >> 8) as u8 ^ byte))
}
