#include "base/blocks.h"

#include <math.h>

const uint16_t bolt_iq2_xxs_codebook[256] = {
	0x0000, 0x0002, 0x0005, 0x0008, 0x000a, 0x0011, 0x0014, 0x0020, 0x0022, 0x0028, 0x002a, 0x0041, 0x0044, 0x0050,
	0x0058, 0x0061, 0x0064, 0x0080, 0x0082, 0x008a, 0x00a2, 0x0101, 0x0104, 0x0110, 0x0115, 0x0140, 0x0184, 0x0198,
	0x0200, 0x0202, 0x0222, 0x0282, 0x0401, 0x0404, 0x0410, 0x0421, 0x0424, 0x0440, 0x0442, 0x0448, 0x0460, 0x0481,
	0x0484, 0x0490, 0x04a4, 0x0500, 0x0502, 0x0508, 0x0520, 0x0546, 0x0569, 0x0580, 0x0591, 0x0609, 0x0610, 0x0640,
	0x0684, 0x06a4, 0x0800, 0x0805, 0x0808, 0x0814, 0x0828, 0x0841, 0x0844, 0x0850, 0x0852, 0x0888, 0x0904, 0x0940,
	0x0a02, 0x0a14, 0x1001, 0x1004, 0x1010, 0x1021, 0x1040, 0x1060, 0x1084, 0x1090, 0x1095, 0x1100, 0x1108, 0x1120,
	0x1150, 0x115a, 0x1180, 0x1224, 0x1245, 0x1400, 0x1408, 0x1420, 0x1425, 0x1449, 0x1480, 0x1518, 0x1562, 0x1600,
	0x1616, 0x1801, 0x1804, 0x1810, 0x1840, 0x1881, 0x1900, 0x1905, 0x19a0, 0x1a51, 0x2000, 0x2002, 0x200a, 0x2044,
	0x2061, 0x2080, 0x2082, 0x2129, 0x2148, 0x2200, 0x2202, 0x2401, 0x2404, 0x2410, 0x2440, 0x2456, 0x2500, 0x2541,
	0x2564, 0x2690, 0x2808, 0x2820, 0x2894, 0x2a44, 0x4001, 0x4004, 0x4010, 0x4018, 0x4021, 0x4024, 0x4040, 0x4048,
	0x4056, 0x4060, 0x4081, 0x4084, 0x4090, 0x4100, 0x4120, 0x4161, 0x4180, 0x4185, 0x4201, 0x4210, 0x4248, 0x4256,
	0x4268, 0x4400, 0x4408, 0x4420, 0x4480, 0x4499, 0x4512, 0x4524, 0x4600, 0x4801, 0x4804, 0x4810, 0x4840, 0x4845,
	0x4900, 0x4958, 0x4961, 0x4982, 0x4a45, 0x4a90, 0x5000, 0x5008, 0x5011, 0x5019, 0x5020, 0x5080, 0x5088, 0x5104,
	0x5142, 0x51a4, 0x5291, 0x5490, 0x5492, 0x550a, 0x5601, 0x5654, 0x5800, 0x5811, 0x5819, 0x5864, 0x5940, 0x5a08,
	0x6004, 0x6010, 0x6040, 0x6068, 0x6100, 0x6155, 0x6218, 0x6260, 0x6400, 0x6405, 0x6510, 0x6512, 0x6584, 0x6842,
	0x8000, 0x8002, 0x800a, 0x8041, 0x8082, 0x8104, 0x8118, 0x8140, 0x8211, 0x8401, 0x8404, 0x8410, 0x8415, 0x8440,
	0x8460, 0x8500, 0x8546, 0x8594, 0x8609, 0x8640, 0x8660, 0x8802, 0x8904, 0x8a11, 0x9004, 0x9010, 0x9024, 0x9040,
	0x90a1, 0x9116, 0x9180, 0x9245, 0x9400, 0x9422, 0x9444, 0x9551, 0x9881, 0x9920, 0xa002, 0xa050, 0xa085, 0xa109,
	0xa200, 0xa418, 0xa850, 0xa904,
};

struct bolt_type_info bolt_type_info(uint32_t type)
{
	static const struct bolt_type_info types[] = { [BOLT_F32] = { "F32", 1, 4 },
		                                       [BOLT_F16] = { "F16", 1, 2 },
		                                       [BOLT_BF16] = { "BF16", 1, 2 },
		                                       [BOLT_Q8_0] = { "Q8_0", 32, sizeof(struct bolt_q8_0) },
		                                       [BOLT_NVFP4] = { "NVFP4", 64, sizeof(struct bolt_nvfp4) },
		                                       [BOLT_IQ2_XXS] = { "IQ2_XXS", 256, sizeof(struct bolt_iq2_xxs) },
#define INFO(name, number, weights, bytes, ...) [number] = { #name, weights, bytes },
		                                       [39] = { "MXFP4" },
		                                       BOLT_COMMUNITY_TYPES(INFO) };

	if (bolt_is_exl3(type))
		return (struct bolt_type_info){ "EXL3", BOLT_EXL3_RUN, 8 * bolt_exl3_half_bits(type) };
	if (type > BOLT_EXL3_ROWS && type <= BOLT_EXL3_ROWS + 8)
		return (struct bolt_type_info){ "EXL3", 256, 2 + 32 * (type - BOLT_EXL3_ROWS) };
	return type < LEN(types) && types[type].name ? types[type] : (struct bolt_type_info){ "unknown" };
}

size_t bolt_type_bytes(enum bolt_type type, size_t count)
{
	struct bolt_type_info info = bolt_type_info(type);

	return info.weights ? count / info.weights * info.bytes : 0;
}

uint16_t bolt_float_half(float value)
{
	uint32_t sign = bolt_float_bits(value) >> 16 & 0x8000;
	float size = fabsf(value);

	if (!isfinite(value))
		return (uint16_t)(sign | (isnan(value) ? 0x7e00 : 0x7c00));
	if (size < 0x1p-14f) /* floats near 0.5 are 2^-24 apart, as subnormal halves are */
		return (uint16_t)(sign | (bolt_float_bits(size + 0.5f) - bolt_float_bits(0.5f)));
	uint32_t bits = bolt_float_bits(MIN(size, 65504.0f)) - (112u << 23);
	return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

static void decode_16(enum bolt_type type, float *out, const char *bytes, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		uint16_t bits;
		memcpy(&bits, bytes + 2 * i, sizeof bits);
		out[i] = type == BOLT_F16 ? bolt_half_float(bits) : bolt_bits_float((uint32_t)bits << 16);
	}
}

static void decode_q8_0(float *out, const struct bolt_q8_0 *block, size_t count)
{
	for (size_t i = 0; i < count; i += 32, block++) {
		float scale = bolt_half_float(block->scale);
		for (size_t j = 0; j < 32; j++)
			out[i + j] = scale * (float)block->weight[j];
	}
}

static void decode_nvfp4(float *out, const struct bolt_nvfp4 *block, size_t count)
{
	static const float e2m1[16] = { 0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6 };

	for (size_t i = 0; i < count / 16; i++, out += 16) {
		const uint8_t *code = block[i / 4].code[i % 4];
		float scale = bolt_e4m3_float(block[i / 4].scale[i % 4]);
		for (size_t j = 0; j < 8; j++) {
			out[j] = scale * e2m1[code[j] & 15];
			out[j + 8] = scale * e2m1[code[j] >> 4];
		}
	}
}

static void decode_iq2_xxs(float *out, const struct bolt_iq2_xxs *block, size_t count)
{
	static const float level[8] = { 8, 25, 43, 0, -8, -25, -43, 0 };

	for (size_t i = 0; i < count / 32; i++) {
		const struct bolt_iq2_xxs *b = &block[i / 8];
		uint32_t word = b->group[i % 8].signs;
		float scale = bolt_half_float(b->scale) * (float)(word >> 27 | 1) / 8;
		for (size_t k = 0; k < 4; k++, word >>= 7) {
			uint32_t entry = bolt_iq2_xxs_codebook[b->group[i % 8].entry[k]];
			uint32_t signs = (word & 0x7f) | (uint32_t)__builtin_parity(word & 0x7f) << 7;
			for (size_t j = 0; j < 8; j++)
				*out++ = scale * level[(entry >> 2 * j & 3) | (signs >> j & 1) << 2];
		}
	}
}

void bolt_type_decode(enum bolt_type type, float *out, const void *blocks, size_t count)
{
	switch (type) {
	case BOLT_F32:
		memcpy(out, blocks, count * sizeof *out);
		break;
	case BOLT_F16:
	case BOLT_BF16:
		decode_16(type, out, blocks, count);
		break;
	case BOLT_Q8_0:
		decode_q8_0(out, blocks, count);
		break;
	case BOLT_NVFP4:
		decode_nvfp4(out, blocks, count);
		break;
	case BOLT_IQ2_XXS:
		decode_iq2_xxs(out, blocks, count);
		break;
	default:
		bolt_community_decode(type, out, blocks, count);
	}
}

static bool is_finite(enum bolt_type type, const uint8_t *block)
{
	if (type == BOLT_NVFP4)
		return MAX(MAX(block[0], block[1]), MAX(block[2], block[3])) < 0x7f;
	if (type == BOLT_F32 || type == BOLT_BF16) {
		const uint8_t *top = block + (type == BOLT_F32 ? 2 : 0);
		return (top[1] & 0x7f) < 0x7f || top[0] < 0x80;
	}
	if (bolt_community(type).weights)
		return bolt_community_is_finite(type, block);
	return bolt_is_exl3(type) || (block[1] & 0x7c) != 0x7c; /* the others start with their one half */
}

bool bolt_type_is_finite(enum bolt_type type, const void *blocks, size_t count)
{
	const size_t step = bolt_type_info(type).bytes, bytes = bolt_type_bytes(type, count);
	bool finite = true;

	for (size_t at = 0; at < bytes; at += step)
		finite &= is_finite(type, (const uint8_t *)blocks + at);
	return finite;
}
