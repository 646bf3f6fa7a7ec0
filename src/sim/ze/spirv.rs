//! The little that the driver reads of a SPIR-V module.

const MAGIC: u32 = 0x0723_0203;
const HEADER_WORDS: usize = 5;
const OP_ENTRY_POINT: u16 = 15;
const OP_FUNCTION: u16 = 54;
const OP_FUNCTION_PARAMETER: u16 = 55;

/// The name of each kernel, and how many arguments it takes. There are none if this is not SPIR-V.
pub fn kernels(module: &[u8]) -> Vec<(Vec<u8>, usize)> {
    let words = module.as_chunks().0.iter();
    let words: Vec<u32> = words.map(|&word| u32::from_le_bytes(word)).collect();
    let Some(([MAGIC, ..], mut rest)) = words.split_first_chunk::<HEADER_WORDS>() else {
        return Vec::new();
    };
    let (mut functions, mut kernels, mut current) = (Vec::new(), Vec::new(), 0);
    // The high half of an instruction's first word is its length.
    while let Some(&first) = rest.first()
        && let Some([_, operands @ ..]) = rest.split_off(..(first >> 16) as usize)
    {
        match (first as u16, operands) {
            (OP_ENTRY_POINT, [_, function, name @ ..]) => {
                let name = name.iter().flat_map(|word| word.to_le_bytes());
                functions.push(*function);
                kernels.push((name.take_while(|&byte| byte != 0).collect(), 0));
            }
            (OP_FUNCTION, [_, function, ..]) => current = *function,
            (OP_FUNCTION_PARAMETER, _) => {
                let all = functions.iter().zip(&mut kernels);
                all.filter(|(function, _)| **function == current)
                    .for_each(|(_, (_, arguments))| *arguments += 1);
            }
            _ => {}
        }
    }
    kernels
}
