// The random numbers that sampling adds to the logits, one a token. They equal the Python's.

#include <stdint.h>

enum { WORDS = 624, SHIFT = 397 };

static inline uint32_t twisted(uint32_t word, uint32_t next, uint32_t far) {
    return far ^ ((word & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

// What torch's `uniform_` gives after `manual_seed`: the low 24 bits of Matsumoto and Nishimura's
// MT19937. Torch makes one number at a time, and these loops make a vector of them.
void uniform(float *out, long count, uint32_t seed) {
    uint32_t state[WORDS] = {seed};
    for (int i = 1; i < WORDS; i++) state[i] = 1812433253 * (state[i - 1] ^ state[i - 1] >> 30) + i;
    for (; count > 0; count -= WORDS, out += WORDS) {
        int i = 0;
        for (; i < WORDS - SHIFT; i++) state[i] = twisted(state[i], state[i + 1], state[i + SHIFT]);
        for (; i < WORDS - 1; i++)
            state[i] = twisted(state[i], state[i + 1], state[i + SHIFT - WORDS]);
        state[i] = twisted(state[i], state[0], state[SHIFT - 1]);
        for (long j = 0; j < (count < WORDS ? count : WORDS); j++) {
            uint32_t y = state[j] ^ state[j] >> 11;
            y ^= y << 7 & 0x9d2c5680;
            y ^= y << 15 & 0xefc60000;
            out[j] = (int32_t)((y ^ y >> 18) & 0xffffff) * 0x1p-24f;
        }
    }
}
